package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/size"
)

// request is an acquire that has no room on the device yet.
type request struct {
	*Lease
	arrived uint64 // the latest grant at that time
	overdue bool   // it has waited long enough to suspect that a client has hung
	fitted  space  // the last that it was found to fit
}

// space is all that decides whether a lease can ever fit.
type space struct {
	room       int64
	pinChanges uint64
}

// waitForRoom gets the lease within its quota, if it has one, and then granted.
// It is called with e.mu held, which it gives up while it waits.
func (e *Engine) waitForRoom(ctx context.Context, l *Lease) error {
	c := l.consumer
	if q := c.quota; q != nil {
		q.waiting[c]++
		if err := standIn(ctx, e, &q.line, l, nil); err != nil {
			return err
		}
	}
	r := &request{Lease: l, arrived: e.grants, fitted: space{room: -1}}
	c.waiting++
	err := standIn(ctx, e, &e.line, r, func() { r.overdue = true })
	if err != nil && c.quota != nil {
		c.quota.charge(l, -1)
		e.serve()
	}
	return err
}

// standIn waits in one of the engine's lines. If clients may be the cause, overdue is called after a while.
func standIn[R any](ctx context.Context, e *Engine, l *line[R], r R, overdue func()) (err error) {
	w := l.join(r)
	if e.serve(); len(w.outcome) > 0 {
		return <-w.outcome
	}
	defer func(began time.Time) { e.counters.Stall(e.topTier, time.Since(began)) }(time.Now())
	if overdue != nil && len(e.accounts) > 0 {
		defer time.AfterFunc(keptPatience, func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			overdue()
			e.serve()
		}).Stop()
	}
	e.mu.Unlock()
	select {
	case err = <-w.outcome:
		e.mu.Lock()
	case <-ctx.Done():
		if e.mu.Lock(); len(w.outcome) == 0 {
			l.dismiss(w, context.Cause(ctx))
			e.serve()
		}
		err = <-w.outcome
	}
	return err
}

// serve settles the waiters that can be settled. It is called whenever room may
// have come free, or anything else that a waiter depends on has changed.
func (e *Engine) serve() {
	e.drain()
	if !e.line.serve() {
		e.abandonLoads(func(*load) bool { return true }) // fetches ahead hold room too
		e.recallKept()
	}
	for _, a := range e.accounts {
		if a.quota != nil && !a.quota.line.serve() {
			a.recallKept()
		}
	}
}

// deviceRoom is the top tier, as a line sees it.
type deviceRoom struct{ *Engine }

func (d deviceRoom) Never(r *request) error {
	err := r.consumer.usable(r.placement)
	if now := (space{d.room(), d.pinChanges}); err == nil && r.fitted != now {
		r.fitted, err = now, cmp.Or(d.tooLargeError(r.Lease), d.reservedError(r.Lease))
	}
	if p := r.placement; err == nil && p.wide() && !p.cramped {
		p.cramped = d.footprint(append(d.stuck(), r.Lease)...) > d.room()
	}
	return err
}

// reservedError returns nil if the lease fits beside the firm reservations, which no wait would end.
func (e *Engine) reservedError(l *Lease) error {
	if firm := e.firmLeases(); len(firm) > 0 && e.leastFootprint(append(firm, l)...) > e.room() {
		return fmt.Errorf("%w: %s does not fit the budget of %s beside %s; put that to sleep, or raise the budget",
			errs.ErrBusy, l, size.Format(e.top.Budget()), errs.Summarize(describe(firm)))
	}
	return nil
}

// tooLargeError returns nil if the lease fits beside the pins.
func (e *Engine) tooLargeError(l *Lease) error {
	if needed := e.leastFootprint(l); needed > e.room() {
		return e.tooLarge(l.String(), e.top.Budget(), e.leastBudget(needed))
	}
	return nil
}

func (e *Engine) tooLarge(what string, budget, needed int64) error {
	remedy := "define smaller groups"
	if len(e.pinned) > 0 {
		remedy = "unpin other groups"
	}
	return errs.TooLarge(what, strings.ToUpper(e.topTier.String()), budget, needed, remedy)
}

func (deviceRoom) Holds(r *request) bool { return len(r.consumer.leases) > 0 }
func (deviceRoom) Left(r *request)       { r.consumer.waiting-- }

// Aside reports whether r needs room that other processes have sat on all the while, as they may have hung.
func (d deviceRoom) Aside(r *request) bool {
	if !r.overdue {
		return false
	}
	stale := slices.DeleteFunc(d.leases(), func(l *Lease) bool {
		return l.consumer.account == nil || l.consumer.waiting > 0 || l.id > r.arrived
	})
	return d.footprint(append(stale, r.Lease)...) > d.room()
}

// Grant packs experts as a last resort: they may have been spread over more slabs than they need.
func (d deviceRoom) Grant(r *request, lastResort bool) bool {
	r.consumer.compact = lastResort
	defer func() { r.consumer.compact = false }()
	return d.grant(r.Lease)
}

// stuck returns the leases of the consumers that wait, and the firm reservations.
func (d deviceRoom) stuck() []*Lease {
	return slices.DeleteFunc(d.leases(), func(l *Lease) bool { return l.consumer.waiting == 0 && !l.consumer.firm })
}

func (d deviceRoom) Coming(turn []*request) bool {
	stuck := d.stuck()
	if len(d.loads) > 0 && slices.ContainsFunc(turn, func(r *request) bool { return r.placement.narrowsSoon() }) {
		return true
	}
	moving := len(d.loads) > 0 || len(stuck) < len(d.leases())
	return moving && slices.ContainsFunc(turn, func(r *request) bool {
		return len(stuck) == 0 || d.footprint(append(stuck, r.Lease)...) <= d.room()
	})
}

func (d deviceRoom) Busy(r *request) error {
	if d.leastFootprint(append(d.stuck(), r.Lease)...) <= d.room() {
		d.cramp(func(*Placement) bool { return true }) // for the next try
	}
	holders := "pins"
	if stuck := d.stuck(); len(stuck) > 0 {
		holders = errs.Summarize(describe(stuck))
	}
	return fmt.Errorf("%w: %s does not fit the budget of %s beside %s; release a lease and try again, or raise the budget",
		errs.ErrBusy, r.Lease, size.Format(d.top.Budget()), holders)
}
