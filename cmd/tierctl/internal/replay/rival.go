package replay

import (
	"container/heap"
	"math"
	"slices"

	"github.com/tierstore/tierstore/internal/trace"
)

// rule gives the worth of a group that is no longer held. The lowest is evicted
// first, and the least recent among equals. ref is its place in Trace.refs.
type rule func(e *entry, ref uint32) int64

func leastRecent(*entry, uint32) int64       { return 0 }
func leastFrequent(e *entry, _ uint32) int64 { return e.uses }

// furthest is Belady's rule.
func furthest(nextUses []int32) rule {
	return func(_ *entry, ref uint32) int64 { return -int64(nextUses[ref]) }
}

// nextUses returns, for each place in refs where a group is let go, the event that next needs it.
func (t *Trace) nextUses() []int32 {
	const never = math.MaxInt32
	next, upcoming := make([]int32, len(t.refs)), slices.Repeat([]int32{never}, len(t.groups))
	for i, e := range slices.Backward(t.events) {
		if e.kind == trace.Sleep { // keeping a group until then gains nothing
			for _, g := range t.models[e.subject] {
				upcoming[g] = never
			}
		}
		for ref := e.from; ref < e.to; ref++ {
			if e.letsGo() {
				next[ref] = upcoming[t.refs[ref]]
			}
			if e.holds() {
				upcoming[t.refs[ref]] = int32(i)
			}
		}
	}
	return next
}

// A wake does both: it holds its groups for as long as it takes to load them.
func (e event) holds() bool {
	return e.kind == trace.Acquire || e.kind == trace.Pin || e.kind == trace.Wake
}

func (e event) letsGo() bool {
	return e.kind == trace.Release || e.kind == trace.Unpin || e.kind == trace.Wake
}

// rival is a cache that loads on demand only. It ignores hints and priorities.
type rival struct {
	top     *tier
	worth   rule
	entries []entry
	idle    idleHeap // resident and not held
	clock   int64
}

type entry struct {
	group   int32
	holds   int
	uses    int64 // ever, even before an eviction
	lastUse int64
	worth   int64
	place   int // in idle
}

func newRival(top *tier, worth rule) *rival {
	r := &rival{top: top, worth: worth, entries: make([]entry, len(top.states))}
	for g := range r.entries {
		r.entries[g].group = int32(g)
	}
	return r
}

func (r *rival) apply(e event) bool {
	t := r.top.trace
	if e.kind == trace.Acquire {
		r.top.countHits(t.groupsOf(e))
	}
	if e.holds() && !r.hold(t.groupsOf(e)) {
		return false
	}
	if e.letsGo() {
		for ref := e.from; ref < e.to; ref++ {
			r.letGo(&r.entries[t.refs[ref]], ref)
		}
	}
	if e.kind == trace.Sleep || e.kind == trace.Unload {
		for _, g := range t.models[e.subject] {
			if r.leaveIdle(g) {
				r.top.evict(g)
			}
		}
	}
	return true
}

func (r *rival) hold(groups []int32) bool {
	// All first, so that loading one does not evict another.
	for _, g := range groups {
		r.leaveIdle(g)
		r.clock++
		e := &r.entries[g]
		e.holds, e.uses, e.lastUse = e.holds+1, e.uses+1, r.clock
	}
	for _, g := range groups {
		if r.top.states[g] != absent {
			continue
		}
		for !r.top.reserve(g) {
			if len(r.idle) == 0 {
				return false
			}
			r.top.evict(heap.Pop(&r.idle).(*entry).group)
		}
		r.top.upload(g, false)
	}
	return true
}

func (r *rival) letGo(e *entry, ref uint32) {
	if e.holds--; e.holds == 0 {
		e.worth = r.worth(e, ref)
		heap.Push(&r.idle, e)
	}
}

// leaveIdle takes g out of the heap, and reports whether it was there.
func (r *rival) leaveIdle(g int32) bool {
	idle := r.top.states[g] != absent && r.entries[g].holds == 0
	if idle {
		heap.Remove(&r.idle, r.entries[g].place)
	}
	return idle
}

type idleHeap []*entry

func (h idleHeap) Len() int { return len(h) }

func (h idleHeap) Less(i, j int) bool {
	return h[i].worth < h[j].worth || h[i].worth == h[j].worth && h[i].lastUse < h[j].lastUse
}

func (h idleHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i, j
}

func (h *idleHeap) Push(x any) {
	e := x.(*entry)
	e.place = len(*h)
	*h = append(*h, e)
}

func (h *idleHeap) Pop() any {
	e := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return e
}
