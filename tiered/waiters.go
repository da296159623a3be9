package tiered

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tierstore/tierstore/internal/size"
)

// maxOvertaken is how often consumers that hold leases may go before a waiter.
// One that never lets go of everything would otherwise starve a waiter that needs it all.
const maxOvertaken = 1000

// waiter is an acquire that has no room yet.
type waiter struct {
	lease     *Lease
	overtaken int
	outcome   chan error
	arrived   uint64 // the latest grant at that time
	overdue   bool   // it has waited long enough to suspect that a client has hung
	fitted    space  // the last that it was found to fit
}

// space is all that decides whether a lease can ever fit.
type space struct {
	room       int64
	pinChanges uint64
}

func (w *waiter) holdsLeases() bool { return len(w.lease.consumer.leases) > 0 }

// waitForRoom is called with s.mu held, which it gives up while it waits.
func (s *Store) waitForRoom(ctx context.Context, l *Lease) (err error) {
	w := &waiter{lease: l, outcome: make(chan error, 1), arrived: s.grants, fitted: space{room: -1}}
	s.waiters = append(s.waiters, w)
	l.consumer.waiting++
	if s.serve(); len(w.outcome) > 0 {
		return <-w.outcome
	}
	defer func(began time.Time) { s.counters.Stall(s.topTier, time.Since(began)) }(time.Now())
	if len(s.borrowers.list()) > 0 {
		defer time.AfterFunc(keptPatience, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			w.overdue = true
			s.serve()
		}).Stop()
	}
	s.mu.Unlock()
	select {
	case err = <-w.outcome:
		s.mu.Lock()
	case <-ctx.Done():
		if s.mu.Lock(); len(w.outcome) == 0 {
			s.dismiss(w, context.Cause(ctx))
			s.serve()
		}
		err = <-w.outcome
	}
	return err
}

func (s *Store) dismiss(w *waiter, err error) {
	s.waiters = slices.DeleteFunc(s.waiters, func(other *waiter) bool { return other == w })
	w.lease.consumer.waiting--
	w.outcome <- err
}

// serve settles the waiters that can be settled. It is called whenever room may
// have come free, or anything else that a waiter depends on has changed.
func (s *Store) serve() {
	s.drain()
	for len(s.waiters) > 0 {
		if !s.refuseOne() && !s.grantOne(false) && !s.breakDeadlock() {
			s.abandonLoads(func(*load) bool { return true }) // fetches ahead hold room too
			s.recallKept()
			return
		}
	}
}

// refuseOne fails a waiter that no release could help.
func (s *Store) refuseOne() bool {
	now := space{s.room(), s.pinChanges}
	for _, w := range s.waiters {
		l := w.lease
		err := l.consumer.usable(l.model)
		if err == nil && w.fitted != now {
			w.fitted, err = now, s.tooLargeError(l)
		}
		if err != nil {
			s.dismiss(w, err)
			return true
		}
	}
	return false
}

// tooLargeError returns nil if the lease fits beside the pins.
func (s *Store) tooLargeError(l *Lease) error {
	needed := s.footprint(l)
	if needed <= s.room() {
		return nil
	}
	return &TooLargeError{
		Tier: strings.ToUpper(s.topTier.String()), Budget: s.top.Budget(), Needed: s.leastBudget(needed),
		what: l.String(), pinned: len(s.pinned) > 0,
	}
}

// eligible returns the waiters whose turn it is.
func (s *Store) eligible() []*waiter {
	line := slices.DeleteFunc(slices.Clone(s.waiters), s.heldUpByClients)
	if len(line) == 0 {
		return s.waiters[:1]
	}
	if line[0].overtaken < maxOvertaken {
		holders := slices.DeleteFunc(slices.Clone(line), func(w *waiter) bool { return !w.holdsLeases() })
		if len(holders) > 0 {
			return holders
		}
	}
	return line[:1]
}

// heldUpByClients reports whether w needs room that other processes have sat on
// all the while. It then keeps nobody waiting behind it, as they may have hung.
func (s *Store) heldUpByClients(w *waiter) bool {
	if !w.overdue {
		return false
	}
	var stale []*Lease
	for _, c := range s.consumers {
		for _, l := range c.leases {
			if c.client.process != "" && c.waiting == 0 && l.id <= w.arrived {
				stale = append(stale, l)
			}
		}
	}
	return s.footprint(append(stale, w.lease)...) > s.room()
}

func (s *Store) grantOne(compact bool) bool {
	for _, w := range s.eligible() {
		c := w.lease.consumer
		c.compact = compact
		granted := s.grant(w.lease)
		if c.compact = false; granted {
			for _, older := range s.waiters[:slices.Index(s.waiters, w)] {
				older.overtaken++
			}
			s.dismiss(w, nil)
			return true
		}
	}
	return false
}

// breakDeadlock fails the newest waiter that holds leases, if only waiting consumers could make room.
func (s *Store) breakDeadlock() bool {
	var stuck []*Lease
	moving := len(s.loads) > 0
	for _, c := range s.consumers {
		if c.waiting > 0 {
			stuck = append(stuck, c.leases...)
		} else {
			moving = moving || len(c.leases) > 0
		}
	}
	mayFit := func(w *waiter) bool {
		return len(stuck) == 0 || s.footprint(append(stuck, w.lease)...) <= s.room()
	}
	if moving && slices.ContainsFunc(s.eligible(), mayFit) {
		return false
	}
	if s.grantOne(true) { // experts may have been spread over more slabs than they need
		return true
	}
	victim := s.waiters[0]
	for _, w := range s.waiters {
		if w.holdsLeases() {
			victim = w
		}
	}
	s.dismiss(victim, fmt.Errorf("%w: %s does not fit the budget of %s beside %s; release a lease and try again, or raise the budget",
		ErrBusy, victim.lease, size.Format(s.top.Budget()), s.holders(stuck)))
	return true
}

func (s *Store) holders(leases []*Lease) string {
	if len(leases) == 0 {
		return "pins"
	}
	return describe(leases)
}
