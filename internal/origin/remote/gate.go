package remote

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// maxRequests is how many requests a model keeps in flight.
	maxRequests = 32
	// maxUrgent lets the pieces under the pipeline's 32 MiB of reads all come in one round.
	maxUrgent = 48
)

// turn is a piece's place in the queue for requests.
type turn struct {
	number int64
	urgent atomic.Bool // a reader waits for it
}

// gate lets requests start: the urgent ones first, and then the oldest. Urgent
// ones count only each other, so they never wait for a long transfer that nobody
// needs yet; the others count all.
type gate struct {
	mu          sync.Mutex
	waiting     []*ticket // by their turns' numbers
	all, urgent int       // in flight
}

type ticket struct {
	*turn
	admitted  chan struct{}
	wasUrgent bool // when it was admitted
}

// pass runs request when its turn comes.
func (g *gate) pass(ctx context.Context, turn *turn, request func() error) error {
	t := &ticket{turn: turn, admitted: make(chan struct{})}
	g.change(func() {
		at := len(g.waiting)
		for at > 0 && g.waiting[at-1].number > t.number {
			at--
		}
		g.waiting = slices.Insert(g.waiting, at, t)
	})
	defer g.change(func() { g.leave(t) })
	select {
	case <-t.admitted:
		return request()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (g *gate) promote(t *turn) { g.change(func() { t.urgent.Store(true) }) }

func (g *gate) leave(t *ticket) {
	if i := slices.Index(g.waiting, t); i >= 0 {
		g.waiting = slices.Delete(g.waiting, i, i+1)
		return
	}
	g.all--
	if t.wasUrgent {
		g.urgent--
	}
}

// change runs do under the lock, and then admits all who may go.
func (g *gate) change(do func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	do()
	for len(g.waiting) > 0 {
		next := slices.IndexFunc(g.waiting, func(t *ticket) bool { return t.urgent.Load() })
		if g.urgent == maxUrgent || next < 0 && g.all >= maxRequests {
			return
		}
		t := g.waiting[max(next, 0)]
		g.waiting = slices.Delete(g.waiting, max(next, 0), max(next, 0)+1)
		g.all++
		if t.wasUrgent = next >= 0; t.wasUrgent {
			g.urgent++
		}
		close(t.admitted)
	}
}
