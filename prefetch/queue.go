package prefetch

import (
	"cmp"
	"slices"
)

// level holds the evictable blocks of the models of one priority.
type level struct {
	priority int
	byPeriod blockHeap // cyclic blocks
	byDue    blockHeap // the same ones
	byHeat   heatQueue // all others
	boosted  blockHeap // those of them with a bonus, oldest use first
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
			boosted:  blockHeap{key: func(b *Block) float64 { return float64(b.lastUse) }, slot: 1},
		})
	}
	return p.levels[i]
}

// leave forgets a level that a model has left, unless another is on it. Each eviction walks the levels.
func (p *Policy) leave(l *level) {
	if !slices.ContainsFunc(p.models, func(m *Model) bool { return m.level == l }) {
		p.levels = slices.DeleteFunc(p.levels, func(other *level) bool { return other == l })
	}
}

func (l *level) add(b *Block) {
	b.queued = true
	if b.cyclic {
		l.byPeriod.push(b)
		l.byDue.push(b)
	} else {
		l.byHeat.push(b)
	}
}

func (l *level) remove(b *Block) {
	b.queued = false
	if b.cyclic {
		l.byPeriod.remove(b)
		l.byDue.remove(b)
	} else {
		l.byHeat.remove(b)
	}
	if b.boosted {
		b.boosted = false
		l.boosted.remove(b)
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
		if b := p.leastLikely(l); b != nil && p.distance(b)*samePeriod >= distance {
			victim = b
		}
		if victim != nil {
			return victim
		}
	}
	return nil
}

// first returns the first evictable block of one of the level's heaps, catching up on what changed since it was queued.
func (l *level) first(h *blockHeap) *Block {
	for len(h.items) > 0 {
		top := &h.items[0]
		switch key := h.key(top.block); {
		case !top.block.evictable():
			l.remove(top.block)
		case key != top.key:
			h.settle(0, heapItem{key, top.rank, top.block})
		default:
			return top.block
		}
	}
	return nil
}
