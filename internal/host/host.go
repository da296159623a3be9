// Package host is the side of a store that its devices share: the RAM tier, the reads
// from files, staging, and packing. A block that several want is read once and held once.
//
// An engine reaches it through a [Port]. Its calls that take no context only decide,
// and may be made under the engine's lock. The host never calls an engine under its own.
package host

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Options shape a host.
type Options struct {
	RAM    int64
	Pack   bool
	Cache  *nvme.Cache
	Logger *slog.Logger
}

// Device is a device with its counters. The first one's also count what all share.
type Device struct {
	vram.Device
	Counters *stats.Counters
}

// Host is one store's.
type Host struct {
	Ports []*Port

	opts    Options
	ctx     context.Context // ends when the store begins to close
	budget  *stats.Memory
	ram     *ramcache.Cache // nil when RAM is the top tier
	caches  bool            // false where the device's memory is RAM already
	packing packing
	work    sync.WaitGroup

	mu       sync.Mutex // after any engine's
	models   map[*catalog.Manifest]*model
	entries  map[catalog.Content]*entry
	slots    map[pieceID]*slot
	reserved reserved
	lastKey  ramcache.Key
	shares   shares
}

// Port is one device's way to the host.
type Port struct {
	*pipeline.Pipeline
	Device

	host      *Host
	allowance atomic.Int64
	follow    func()

	// Guarded by Host.mu.
	claims ramplan.Claims
	keeps  map[*entry]int // how many of its blocks have their home in each
}

// New returns the host of some devices, which are all of a kind. Its background work ends with ctx.
func New(ctx context.Context, opts Options, devices ...Device) (_ *Host, err error) {
	first := devices[0]
	h := &Host{
		opts: opts, ctx: ctx, budget: &first.Counters.RAM, caches: !first.Info().Integrated,
		packing: packing{turn: make(chan struct{}, 1)},
		models:  map[*catalog.Manifest]*model{}, entries: map[catalog.Content]*entry{}, slots: map[pieceID]*slot{},
	}
	if h.budget.SetBudget(opts.RAM); !first.Info().Host {
		if h.ram, err = ramcache.New(opts.RAM, &pinner{devices: devices}, first.Counters); err != nil {
			return nil, err
		}
	}
	pipe := pipeline.New(first.Device, h.ram, first.Counters)
	for i, d := range devices {
		if i > 0 {
			pipe = pipe.Beside(d.Device, d.Counters)
		}
		h.Ports = append(h.Ports, &Port{Pipeline: pipe, Device: d, host: h, follow: func() {}, claims: ramplan.Claims{Roomy: true}, keeps: map[*entry]int{}})
	}
	h.divide()
	return h, nil
}

// Close is for a host whose ports have all been closed.
func (h *Host) Close() error {
	h.work.Wait()
	if h.ram == nil {
		return nil
	}
	if err := h.ram.Close(); !errors.Is(err, vram.ErrLost) { // which is no news
		return err
	}
	return nil
}

// Close waits for the port's copies.
func (p *Port) Close() error { return p.Pipeline.Close() }

// Trim gives RAM that holds nothing back to the system.
func (p *Port) Trim() {
	if p.host.ram != nil {
		p.host.ram.Trim()
	}
}

// Warn logs a warning.
func (p *Port) Warn(message string, args ...any) { p.host.opts.Logger.Warn(message, args...) }

// Cache returns the cache folder.
func (p *Port) Cache() *nvme.Cache { return p.host.opts.Cache }

func (p *Port) lost() bool { return p.Alive().Err() != nil }
