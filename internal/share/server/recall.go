package server

import (
	"slices"

	"github.com/tierstore/tierstore/internal/control/wire"
)

// RecallKept implements [engine.Client].
func (b *borrower) RecallKept() <-chan struct{} { return b.recall(wire.Recalled{Kept: true}) }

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
	b.mu.Lock()
	for _, slab := range r.Slabs {
		if b.slabs[slab] > 0 {
			delete(b.slabs, slab)
			b.engine.Returned(slab)
		}
	}
	b.mu.Unlock()
	b.outbox.Lock()
	defer b.outbox.Unlock()
	if r.Kept && b.outbox.answered != nil {
		close(b.outbox.answered)
		b.outbox.answered = nil
	}
}
