package tiered

import (
	"context"
	"slices"

	"github.com/tierstore/tierstore/internal/control/wire"
)

// recall returns a channel that closes when the client has answered for its kept leases.
func (b *borrower) recall(r wire.Recalled) <-chan struct{} {
	out := &b.outbox
	out.Lock()
	defer out.Unlock()
	out.Slabs = append(out.Slabs, r.Slabs...)
	if r.Kept && out.answered == nil {
		out.answered = make(chan struct{})
	}
	out.Kept = out.Kept || r.Kept
	select {
	case out.wake <- struct{}{}:
	default:
	}
	return out.answered
}

func (b *borrower) sendRecalls() {
	b.outbox.Lock()
	r := b.outbox.Recalled
	b.outbox.Recalled = wire.Recalled{}
	b.outbox.Unlock()
	b.mu.Lock()
	r.Slabs = slices.DeleteFunc(r.Slabs, func(slab uint64) bool { return b.slabs[slab] == 0 })
	b.mu.Unlock()
	if r.Kept || len(r.Slabs) > 0 {
		_ = b.session.Notify(wire.Recall, r) // a failure ends the connection, which is watched
	}
}

func (b *borrower) returned(r wire.Recalled) {
	s, reap := b.store, false
	b.mu.Lock()
	for _, slab := range r.Slabs {
		if b.slabs[slab] > 0 {
			delete(b.slabs, slab)
			reap = s.pool.Returned(slab) || reap
		}
	}
	b.mu.Unlock()
	if reap { // whoever wanted the memory may have given up
		s.mu.Lock()
		s.reapInBackground()
		s.mu.Unlock()
	}
	b.outbox.Lock()
	defer b.outbox.Unlock()
	if r.Kept && b.outbox.answered != nil {
		close(b.outbox.answered)
		b.outbox.answered = nil
	}
}

// recallKept asks the clients for the leases that they keep, if room has become short. It is called with Store.mu held.
func (s *Store) recallKept() {
	if s.keptOut && (len(s.waiters) > 0 || !s.policy.Roomy()) {
		s.keptOut = false
		for _, b := range s.borrowers.list() {
			b.recall(wire.Recalled{Kept: true})
		}
	}
}

// awaitKept gets back the leases that clients keep but do not use, before a call that leases would fail.
func (s *Store) awaitKept(ctx context.Context) {
	borrowers := s.borrowers.list()
	if len(borrowers) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, keptPatience)
	defer cancel()
	answers := make([]<-chan struct{}, len(borrowers))
	for i, b := range borrowers {
		answers[i] = b.recall(wire.Recalled{Kept: true})
	}
	for i, answered := range answers {
		select {
		case <-answered:
		case <-borrowers[i].ctx.Done():
		case <-ctx.Done():
		}
	}
}
