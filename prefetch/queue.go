package prefetch

import (
	"cmp"
	"container/heap"
	"slices"
)

// level holds the evictable blocks of the models of one priority.
type level struct {
	priority int
	byPeriod blockHeap // cyclic blocks
	byDue    blockHeap // the same ones
	byHeat   blockHeap // all others
}

func (p *Policy) levelOf(priority int) *level {
	i, found := slices.BinarySearchFunc(p.levels, priority, func(l *level, priority int) int {
		return cmp.Compare(l.priority, priority)
	})
	if !found {
		p.levels = slices.Insert(p.levels, i, &level{
			priority: priority,
			byPeriod: blockHeap{key: func(b *Block) float64 { return -float64(b.period) }},
			byDue:    blockHeap{key: func(b *Block) float64 { return float64(b.due()) }, slot: 1},
			byHeat:   blockHeap{key: func(b *Block) float64 { return b.heat }},
		})
	}
	return p.levels[i]
}

func (l *level) add(b *Block) {
	b.queued = true
	if b.cyclic {
		heap.Push(&l.byPeriod, b)
		heap.Push(&l.byDue, b)
	} else {
		heap.Push(&l.byHeat, b)
	}
}

func (l *level) remove(b *Block) {
	b.queued = false
	if b.cyclic {
		heap.Remove(&l.byPeriod, b.inHeaps[0])
		heap.Remove(&l.byDue, b.inHeaps[1])
	} else {
		heap.Remove(&l.byHeat, b.inHeaps[0])
	}
}

// furthest returns the evictable block of the lowest priority whose next use is furthest off.
func (p *Policy) furthest() *Block {
	for _, l := range p.levels {
		victim, distance := l.first(&l.byPeriod), 0.0
		if victim != nil {
			distance = float64(victim.period)
			if b := l.first(&l.byDue); p.overdue(&b.usage, b.model) && float64(p.clock-b.lastUse) > distance {
				victim, distance = b, float64(p.clock-b.lastUse)
			}
		}
		// A period is known only to within samePeriod, and no expert is needed more often than its layer.
		if b := l.first(&l.byHeat); b != nil && p.pace.distance(b.heat)*samePeriod >= distance {
			victim = b
		}
		if victim != nil {
			return victim
		}
	}
	return nil
}

// blockHeap orders blocks by a key and then by rank, lowest first. It keeps
// both beside the pointer, so that sifting compares without touching blocks.
type blockHeap struct {
	key   func(*Block) float64
	slot  int // of Block.inHeaps
	items []heapItem
}

type heapItem struct {
	key, rank float64
	block     *Block
}

// first returns the first evictable block of one of the level's heaps, catching up on what changed since it was queued.
func (l *level) first(h *blockHeap) *Block {
	for len(h.items) > 0 {
		top := &h.items[0]
		switch key := h.key(top.block); {
		case !top.block.evictable():
			l.remove(top.block)
		case key != top.key:
			top.key = key
			heap.Fix(h, 0)
		default:
			return top.block
		}
	}
	return nil
}

func (h *blockHeap) Len() int { return len(h.items) }

func (h *blockHeap) Less(i, j int) bool {
	a, b := &h.items[i], &h.items[j]
	return a.key < b.key || a.key == b.key && a.rank < b.rank
}

func (h *blockHeap) Swap(i, j int) {
	h.items[i], h.items[j] = h.items[j], h.items[i]
	h.items[i].block.inHeaps[h.slot], h.items[j].block.inHeaps[h.slot] = i, j
}

func (h *blockHeap) Push(x any) {
	b := x.(*Block)
	b.inHeaps[h.slot] = len(h.items)
	h.items = append(h.items, heapItem{h.key(b), b.rank, b})
}

func (h *blockHeap) Pop() any {
	last := len(h.items) - 1
	b := h.items[last].block
	h.items[last] = heapItem{}
	h.items = h.items[:last]
	return b
}
