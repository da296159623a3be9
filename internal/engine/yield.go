package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/errs"
)

// oustAll ends the reservations that yield: at once, or when their passes have. One that is being made
// spares those of its own model, since it was planned beside them. It is called with e.mu held, as is oust.
func (e *Engine) oustAll(making *Reservation) {
	for _, r := range e.reservations {
		if r.yields && (making == nil || r.owner != making.owner) && !r.ousted {
			r.oust()
		}
	}
}

var errMadeWay = fmt.Errorf("%w: others need the memory", errs.ErrBusy)

func (r *Reservation) oust() {
	r.unwant(errMadeWay)
	if r.ousted = true; r.lease == nil && r.arena.policy != nil {
		r.arena.policy.Sleep()
		r.dismiss()
	}
}

// dismiss has the tenant free the rest. It calls no method of the policy's, so an eviction can call it.
func (r *Reservation) dismiss() {
	e := r.owner.engine
	if r.ousted = true; r.filled && !e.closed {
		r.setFilled(false)
		e.calls.Go(func() {
			if err := r.tenant.Close(); err != nil { // unloading tries again
				e.log.Warn("freeing a schedule or a table that has made way", "error", err)
			}
		})
	}
}

// makeWay is oustAll, and returns when those that are between passes have freed all that they had.
func (e *Engine) makeWay() {
	e.mu.Lock()
	e.oustAll(nil)
	e.mu.Unlock()
	_ = e.closeTenants(func(r *Reservation) bool { return r.ousted && r.lease == nil }) // dismiss has logged it
}

func (e *Engine) closeTenants(matches func(*Reservation) bool) (err error) {
	e.mu.Lock()
	reservations := slices.DeleteFunc(slices.Clone(e.reservations), func(r *Reservation) bool { return !matches(r) })
	e.mu.Unlock()
	for _, r := range reservations {
		err = errors.Join(err, r.tenant.Close())
	}
	return err
}

// countTenants brings the counters up to date with the replays.
func (e *Engine) countTenants() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range e.reservations {
		if r.filled {
			r.tenant.Count()
		}
	}
}
