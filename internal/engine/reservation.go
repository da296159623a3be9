package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Reservation is a range of the top tier that a schedule or a table fills by itself, for one model.
// Inside it is a model of one blank group, so it waits its turn, and is counted and named, as any lease is.
//
// A firm one stays until it is vacated, and whoever needs its room is refused as busy.
// One that yields is held only for a pass, and ends as soon as anybody else needs memory.
type Reservation struct {
	owner    *Placement
	arena    *Placement
	consumer *Consumer
	tenant   Tenant
	yields   bool
	closing  sync.Mutex
	wanted   context.Context // ends when it is ousted
	unwant   context.CancelCauseFunc

	// Guarded by Engine.mu.
	lease  *Lease
	filled bool // by the tenant, since it was last vacated
	ousted bool
}

// Tenant is what uses a reservation.
type Tenant interface {
	// Close frees all that it has, the reservation too. It is called with no lock held, and perhaps again.
	Close() error
	// Count adds to the counters what the device has done unseen. It does not wait.
	Count()
	// Holdings never changes once the reservation is filled.
	Holdings() Holdings
}

// Holdings says what a tenant has.
type Holdings struct {
	Status   backend.HoldingStatus
	Tensors  map[int]stats.Tier // where each of the checkpoint's is while it is awake
	Resident int64              // bytes of weights in the top tier
}

// Host returns the model's side of the host, for a tenant to take pieces from.
func (p *Placement) Host() (*host.Port, *host.Tenancy) { return p.engine.port, p.tenancy }

// Manifest returns the model.
func (p *Placement) Manifest() *catalog.Manifest { return p.manifest }

// Name returns the model's name.
func (p *Placement) Name() string { return p.name }

// Counters returns the model's figures, and the tier that leases point into.
func (p *Placement) Counters() (*stats.Model, stats.Tier) { return p.counters, p.engine.topTier }

// Begin counts a call that fills the model's memory, and returns a context that also ends with the model.
func (p *Placement) Begin(ctx context.Context) (_ context.Context, done func(), err error) {
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	if err := p.usable(); err != nil {
		return nil, nil, err
	}
	p.work.Add(1)
	ctx, stop := await.EndingWith(ctx, p.ctx)
	return ctx, func() {
		stop()
		p.work.Done()
	}, nil
}

// Room returns what a reservation could have, within a limit unless that is zero, and what makes the error for one that needs more.
// One that yields takes nothing from other models, and is refused where leases are meant to be seen.
func (p *Placement) Room(limit int64, yields bool) (room int64, tooLarge func(what string, needed int64) error, err error) {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := p.usable(); err != nil {
		return 0, nil, err
	}
	taken := e.footprint(e.firmLeases()...)
	if yields {
		if e.trace.w != nil || slices.ContainsFunc(p.groups, func(g group) bool { return g.pinned() }) {
			return 0, nil, fmt.Errorf("%w: a schedule that yields is not made while a trace is recorded or the model has pins", errs.ErrBusy)
		}
		var staying []*vram.Block
		for _, other := range e.placements {
			for i := range other.blocks {
				if b := &other.blocks[i]; b.policy != nil && b.policy.Resident() && (other != p || b.leases > 0) {
					staying = append(staying, b.memory)
				}
			}
		}
		taken = e.pool.FootprintBeside(staying, nil)
	}
	granule, tier := e.dev.Info().Granule, strings.ToUpper(e.topTier.String())
	if room = max(e.room()-taken, 0); limit > 0 {
		room = min(room, limit)
	}
	return room / granule * granule, func(what string, needed int64) error {
		if needed = (needed + granule - 1) / granule * granule; limit > 0 && needed > limit {
			return errs.TooLarge(what, tier, limit, needed, "use leases")
		}
		return errs.TooLarge(what, tier, e.top.Budget(), e.leastBudget(taken+needed), "use leases")
	}, nil
}

// firmLeases is called with e.mu held.
func (e *Engine) firmLeases() (leases []*Lease) {
	for _, r := range e.reservations {
		if !r.yields && r.lease != nil {
			leases = append(leases, r.lease)
		}
	}
	return leases
}

// Reserve returns addresses for so many bytes, with no memory yet. kind names it in messages. The caller has begun a call.
func (p *Placement) Reserve(ctx context.Context, kind string, bytes int64, yields bool, tenant Tenant) (*Reservation, error) {
	e := p.engine
	placed, _, err := e.Place(ctx, p.manifest.Blank(kind, bytes), backend.Request{})
	if err != nil {
		return nil, err
	}
	r := &Reservation{owner: p, arena: placed.(*Placement), tenant: tenant, yields: yields}
	r.wanted, r.unwant = context.WithCancelCause(context.Background())
	r.consumer = e.enlist(&Consumer{name: "until it sleeps or is closed", firm: !yields})
	if yields {
		r.consumer.name = "in a pass"
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	r.arena.name, r.arena.counters, r.arena.reservation = p.name, p.counters, r
	r.arena.declare(p.priority)
	e.reservations = append(e.reservations, r)
	return r, nil
}

// Filling returns a context that also ends if the reservation has to make way, since the tenant may be waiting for what it was to give up.
func (r *Reservation) Filling(ctx context.Context) (context.Context, func()) {
	return await.EndingWith(ctx, r.wanted)
}

// Base returns the first address.
func (r *Reservation) Base() vram.Ptr { return r.arena.Base(0) }

// Take waits for the room and maps it. The model's leased copy makes way, in RAM too.
func (r *Reservation) Take(ctx context.Context) error {
	e, l := r.owner.engine, r.consumer.newLease(r.arena, []int{0})
	e.mu.Lock()
	err := r.owner.usable()
	if err == nil {
		r.owner.policy.Sleep()
		e.fileClaims()
	}
	if e.mu.Unlock(); err != nil {
		return err
	}
	if err := l.acquire(ctx); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	r.hold(l)
	return r.owner.usable() // it was retired just before the lease would have stopped that
}

func (r *Reservation) hold(l *Lease) {
	e := r.owner.engine
	if r.lease = l; !r.yields {
		for i := range r.arena.blocks {
			e.policy.Pin(r.arena.blocks[i].policy) // so that the plans leave its room out
		}
		e.pinChanges++
		e.serve()
	}
}

// Filled says that the tenant has put its bytes there.
func (r *Reservation) Filled() {
	r.owner.engine.mu.Lock()
	defer r.owner.engine.mu.Unlock()
	r.setFilled(true)
}

func (r *Reservation) setFilled(filled bool) {
	if r.filled == filled {
		return
	}
	sign := int64(-1)
	if r.filled = filled; filled {
		sign = 1
	}
	r.owner.counters.Resident.Add(sign * r.tenant.Holdings().Resident)
	r.owner.engine.counters.ScheduledBytes.Add(sign * r.arena.bytes)
}

// Resume holds a reservation that yields for a pass, unless it has made way.
func (r *Reservation) Resume() error {
	e := r.owner.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := r.owner.usable(); err != nil || r.lease != nil {
		return err
	}
	if l := r.consumer.newLease(r.arena, []int{0}); !r.ousted && e.grantAtOnce(l) {
		r.hold(l)
		return nil
	}
	r.oust()
	return fmt.Errorf("the %s is %w: it has made way for others", r.arena.manifest.Groups[0].Name, errs.ErrClosed)
}

// Leave ends the hold, after the work before end, which may be nil. The bytes stay until somebody needs the room.
func (r *Reservation) Leave(end *vram.Fence) {
	e := r.owner.engine
	if end != nil {
		e.pool.Used(end, r.arena.Blocks...)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	r.leave()
}

func (r *Reservation) leave() {
	e, l := r.owner.engine, r.lease
	if l == nil {
		return
	}
	if r.lease = nil; !r.yields {
		for i := range r.arena.blocks {
			e.policy.Unpin(r.arena.blocks[i].policy)
		}
		e.pinChanges++
	}
	if e.revoke(l); r.ousted {
		r.oust()
		e.serve()
	}
}

// Vacate gives the memory back to the driver, and keeps the addresses. No work may use it any more.
func (r *Reservation) Vacate(ctx context.Context) error {
	e := r.owner.engine
	e.mu.Lock()
	r.setFilled(false)
	if r.leave(); r.arena.policy != nil {
		r.arena.policy.Sleep()
		e.fileClaims()
	}
	e.mu.Unlock()
	return e.trim(ctx)
}

// Close frees the reservation, once the work that Leave was told of has ended. It can be tried again after an error.
func (r *Reservation) Close() error {
	e := r.owner.engine
	r.closing.Lock()
	defer r.closing.Unlock()
	e.mu.Lock()
	r.setFilled(false)
	r.leave()
	r.arena.retired = true
	e.mu.Unlock()
	if err := errors.Join(r.consumer.Close(), r.arena.Free(context.Background())); err != nil {
		return err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.reservations = slices.DeleteFunc(e.reservations, func(other *Reservation) bool { return other == r })
	return nil
}
