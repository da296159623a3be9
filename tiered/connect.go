package tiered

import (
	"cmp"
	"context"
	"errors"
	"log/slog"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/share"
	"github.com/tierstore/tierstore/internal/share/client"
	"github.com/tierstore/tierstore/vram"
)

// clientRAM gives a client's copies the full staging ring. Nothing else takes any of it.
const clientRAM = 1 << 30

// DefaultSocket returns where tierctl looks for a store: $TIERSTORE_SOCKET, else
// tierstore.sock in $XDG_RUNTIME_DIR, else in a private folder under [os.TempDir].
func DefaultSocket() string { return share.DefaultSocket() }

// Connect returns a store whose weights belong to the one that listens at socket,
// by default [DefaultSocket]: `tierctl serve`, or any store with [Options.Socket].
// Leases point at that store's memory, mapped read-only, under its budgets.
//
// Clients that load the same files in the same groups share one copy, which
// outlasts them: Unload and Close only let go of it. Both processes must see the
// files at the same paths. An Acquire returns once its copies have ended.
//
// If the server goes, leases stay valid and other calls give [ErrDisconnected].
// Close the store, and connect again.
func Connect(ctx context.Context, socket string) (*Store, error) { return ConnectTo(ctx, socket, "") }

// ConnectTo is Connect to one of the server's devices, where Connect takes the first.
// A GPU is named as this process numbers it, and matched by its UUID.
func ConnectTo(ctx context.Context, socket, device string) (*Store, error) {
	return connect(ctx, socket, device, vram.OpenLike)
}

func connect(ctx context.Context, socket, device string, openLike func(vram.Info) (vram.Device, error)) (*Store, error) {
	c, err := client.Dial(ctx, cmp.Or(socket, DefaultSocket()), device, openLike)
	if err != nil {
		return nil, err
	}
	opts := Options{RAM: clientRAM, CacheDir: c.Lender.CacheDir, CacheSize: c.Lender.CacheSize, Logger: slog.New(slog.DiscardHandler)}
	s, err := newStore(opts, c.Device().Close, count(c.Device(), c.Name(), c.Counters))
	if err != nil {
		c.Shut()
		return nil, errors.Join(err, c.Close(), c.Device().Close())
	}
	s.on, s.undo = backend.Set{c}, append(s.undo, s.host.Ports[0].Close)
	s.roster.Use(s.on)
	return s, nil
}
