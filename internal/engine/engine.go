// Package engine decides what is on one device: who gets room, what is fetched, and what is evicted.
//
// One lock covers every decision, and nothing slow happens under it: decisions only set
// room aside, and goroutines then move the bytes, through the store's host.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Engine is the [backend.Backend] of a device in this process.
type Engine struct {
	name     string
	port     *host.Port
	dev      vram.Device
	counters *stats.Counters
	log      *slog.Logger

	// The top tier is the one that leases point into: VRAM, or RAM with the device none.
	topTier stats.Tier
	top     *stats.Memory
	pool    *vram.Pool
	scratch int64 // of its budget, for decoding

	alive  context.Context // ends when the device is lost
	ctx    context.Context // ends then too, or at Shut
	cancel context.CancelCauseFunc
	calls  sync.WaitGroup // whatever may wait

	mu     sync.Mutex // guards the rest
	closed bool
	policy *prefetch.Policy
	trace  recorder

	placements   []*Placement
	reservations []*Reservation
	pinned       map[*block]struct{}
	pinChanges   uint64

	accounts     []*Account
	consumers    []*Consumer
	lastConsumer int
	line         line[*request]
	grants       uint64             // so far
	loads        map[*load]struct{} // not yet queued in full

	allowance int64          // of RAM, as the policy has it
	claims    ramplan.Claims // as the host has them
}

// New returns the engine of a port's device. The device none ignores budget, and goes by the host's.
func New(name string, port *host.Port, budget int64, log *slog.Logger) *Engine {
	c := port.Counters
	e := &Engine{
		name: name, port: port, dev: port.Device.Device, counters: c, log: log, topTier: stats.RAM, top: &c.RAM, alive: port.Alive(),
		pinned: map[*block]struct{}{}, loads: map[*load]struct{}{},
		allowance: port.Allowance(), claims: ramplan.Claims{Roomy: true},
	}
	if !e.dev.Info().Host {
		e.topTier, e.top = stats.VRAM, &c.VRAM
		c.VRAM.SetBudget(budget)
	}
	e.pool = vram.NewPool(e.dev, e.top, c)
	e.policy = prefetch.New(e.policyBudget(), tiers{e})
	e.line.room = deviceRoom{e}
	port.OnShrink(e.followHost)
	c.BeforeReading(e.countTenants)
	e.ctx, e.cancel = context.WithCancelCause(e.alive)
	context.AfterFunc(e.ctx, e.mourn)
	return e
}

// mourn fails the waiters of a lost device, and leaves its RAM to the others.
func (e *Engine) mourn() {
	if cause := context.Cause(e.ctx); errors.Is(cause, vram.ErrLost) {
		e.mu.Lock()
		e.serve()
		e.followAllowance()
		e.fileClaims()
		e.mu.Unlock()
		e.log.Error("the store can serve no more", "error", cause)
	}
}

// Name implements [backend.Backend].
func (e *Engine) Name() string { return e.name }

// Device implements [backend.Backend].
func (e *Engine) Device() vram.Device { return e.dev }

// Stats implements [backend.Backend].
func (e *Engine) Stats() stats.Snapshot { return e.counters.Snapshot() }

// ResetStats implements [backend.Backend].
func (e *Engine) ResetStats() { e.counters.Reset() }

// Err implements [backend.Backend].
func (e *Engine) Err() error { return backend.Lost(e.alive) }

// usable is called with e.mu held.
func (e *Engine) usable() error {
	if e.closed {
		return errs.ErrStoreClosed
	}
	return e.Err()
}

// enter counts a call that Shut must wait for.
func (e *Engine) enter() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := e.usable()
	if err == nil {
		e.calls.Add(1)
	}
	return err
}

// Shut implements [backend.Backend].
func (e *Engine) Shut() {
	e.mu.Lock()
	e.closed = true
	e.serve()
	e.mu.Unlock()
	e.cancel(errs.ErrStoreClosed)
	e.calls.Wait()
}

// Close implements [backend.Backend].
func (e *Engine) Close() (err error) {
	e.mu.Lock()
	consumers, placements := slices.Clone(e.consumers), slices.Clone(e.placements)
	e.mu.Unlock()
	for _, c := range consumers {
		err = errors.Join(err, c.Close())
	}
	for _, p := range placements { // of loads that failed, and then failed to free them
		err = errors.Join(err, p.Free(context.Background()))
	}
	return errors.Join(err, e.port.Close(), e.pool.SetAside(-e.scratch), e.stopRecording(nil))
}
