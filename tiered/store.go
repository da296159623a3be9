package tiered

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/share/server"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Store holds models under a budget for each of its devices, and one for RAM. It is safe for concurrent use.
type Store struct {
	*core
	on backend.Set // all of the core's devices, or the one that On chose
}

// core is what a store and its views share.
type core struct {
	roster *roster.Roster
	host   *host.Host     // with a port for each of the roster's backends
	server *server.Server // nil on a connected store
	undo   []func() error // what Close ends with, last first

	closing sync.Mutex
}

// On returns the store as one of its devices sees it, named as in [Store.Devices].
// The view's consumers work on that device, its models are placed there alone,
// and its VRAM budget, health and figures are that device's. Closing it closes the store.
func (s *Store) On(device string) (*Store, error) {
	if device == "" || device == "auto" {
		return &Store{s.core, s.on[:1]}, nil
	}
	all := s.roster.Backends
	i, err := all.Find(device)
	if err != nil && s.server == nil {
		return nil, fmt.Errorf("%w; name the device as you connect", err)
	} else if err != nil {
		return nil, err
	}
	return &Store{s.core, all[i : i+1]}, nil
}

// Devices names the store's devices, in the order that they were given. One that is listed again is numbered: "cuda:0#2".
func (s *Store) Devices() []string { return strings.Split(s.on.String(), ",") }

// Device returns the first device, for a program that needs streams or
// buffers and has no CUDA binding of its own.
func (s *Store) Device() vram.Device { return s.on[0].Device() }

// Health probes the device and returns its state, with the first cause unless
// it is healthy. All stores on one GPU share the state, and it never improves.
// The probe waits for no queued work. Several devices are lost only if all are,
// and degraded if any is not healthy.
//
// On a lost device the cause is an [ErrDeviceLost]. Calls that wait wake with
// it, and new ones fail with it. Release, Unload and Close still work, and so do the other devices.
func (s *Store) Health() (stats.Health, error) { return s.on.Health() }

// Budget returns the first device's budget of the tier that leases point into: VRAM, or RAM with the
// device none. On a connected store it is no more than the client's quota.
// It is cheap enough for every forward pass, unlike [Store.Stats].
func (s *Store) Budget(ctx context.Context) (int64, error) { return s.on[0].Budget(ctx) }

// SetVRAM changes the VRAM budget. When it returns nil, the driver has all that
// was over the budget back, for the engine to use.
//
// If leases hold more than the budget, it frees all else and names them in an
// [ErrLeased]. The budget stands even so, and the rest goes back as they are
// released. A budget that the pins do not fit gives an [ErrTooLarge] and changes nothing.
// Each of several devices gets the budget, or refuses it, by itself.
func (s *Store) SetVRAM(ctx context.Context, budget int64) error {
	return public(s.on.SetVRAM(ctx, budget))
}

// SetRAM changes the RAM budget. What copies in flight hold over it goes back
// as they end. With the device none, it behaves as SetVRAM does with a GPU.
func (s *Store) SetRAM(ctx context.Context, budget int64) error {
	if err := settings.CheckRAM(budget); err != nil {
		return err
	}
	return public(s.on.SetRAM(ctx, budget))
}

// Close refuses further calls, waits for queued work and frees everything.
// While leases are out it frees nothing and names them in an [ErrLeased];
// they stay valid, and Close can be called again after their release.
func (s *Store) Close() error {
	s.closing.Lock()
	defer s.closing.Unlock()
	if s.undo == nil {
		return nil
	}
	err := s.roster.Shut()
	if err != nil {
		return err
	}
	if s.server != nil {
		err = s.server.Close() // only now, so that tierctl can show who keeps the store open
	}
	err = errors.Join(err, s.roster.Close())
	for _, step := range slices.Backward(s.undo) {
		err = errors.Join(err, step())
	}
	s.undo = nil
	return err
}
