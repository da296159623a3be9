package pipeline

import (
	"container/heap"
	"context"
	"sync"
	"sync/atomic"
)

// Turn is a job's place in line. Demand goes before prefetch, and then older before newer.
type Turn struct {
	serial   uint64
	demanded atomic.Bool
	promoted chan struct{}
}

var turns atomic.Uint64

// NewTurn returns a place behind all earlier ones.
func (p *Pipeline) NewTurn(demand bool) *Turn {
	t := &Turn{serial: turns.Add(1), promoted: make(chan struct{})}
	if demand {
		t.Promote()
	}
	return t
}

// Promote makes the rest of the job a demand.
func (t *Turn) Promote() {
	if !t.demanded.Swap(true) {
		close(t.promoted)
	}
}

// gate is a weighted semaphore that serves by turn.
type gate struct {
	demandFree bool // demand passes at once, and only holds prefetch back

	mu       sync.Mutex
	capacity int64
	inside   int64
	waiting  ticketHeap
}

type ticket struct {
	gate     *gate
	turn     *Turn
	weight   int64
	admitted chan struct{}

	demand bool
	index  int // in gate.waiting, or -1
}

// join gets in line without waiting. The ticket must be left, whether or not it was admitted.
func (g *gate) join(turn *Turn, weight int64) *ticket {
	t := &ticket{gate: g, turn: turn, weight: weight, admitted: make(chan struct{}), demand: turn.demanded.Load()}
	g.mu.Lock()
	defer g.mu.Unlock()
	heap.Push(&g.waiting, t)
	g.admit()
	return t
}

func (g *gate) size() int64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.capacity
}

func (g *gate) resize(capacity int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.capacity = capacity
	g.admit()
}

// enter is join and wait. After an error there is nothing to leave.
func (g *gate) enter(ctx context.Context, turn *Turn, weight int64) (*ticket, error) {
	t := g.join(turn, weight)
	if err := t.wait(ctx); err != nil {
		t.leave()
		return nil, err
	}
	return t, nil
}

func (g *gate) admit() {
	for len(g.waiting) > 0 {
		t := g.waiting[0]
		if g.inside > 0 && g.inside+t.weight > g.capacity && (!t.demand || !g.demandFree) {
			return
		}
		heap.Pop(&g.waiting)
		g.inside += t.weight
		close(t.admitted)
	}
}

func (t *ticket) wait(ctx context.Context) error {
	for promoted := t.turn.promoted; ctx.Err() == nil; {
		select {
		case <-t.admitted:
			return nil
		case <-ctx.Done():
		case <-promoted:
			promoted = nil
			t.promote()
		}
	}
	return context.Cause(ctx)
}

func (t *ticket) promote() {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if t.index >= 0 && !t.demand {
		t.demand = true
		heap.Fix(&g.waiting, t.index)
		g.admit()
	}
}

func (t *ticket) leave() {
	g := t.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if t.index >= 0 {
		heap.Remove(&g.waiting, t.index)
	} else {
		g.inside -= t.weight
	}
	g.admit()
}

type ticketHeap []*ticket

func (h ticketHeap) Len() int { return len(h) }

func (h ticketHeap) Less(i, j int) bool {
	if h[i].demand != h[j].demand {
		return h[i].demand
	}
	return h[i].turn.serial < h[j].turn.serial
}

func (h ticketHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *ticketHeap) Push(x any) {
	t := x.(*ticket)
	t.index = len(*h)
	*h = append(*h, t)
}

func (h *ticketHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.index = nil, -1
	*h = (*h)[:last]
	return t
}
