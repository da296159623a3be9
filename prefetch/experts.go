package prefetch

import "math"

// freshBonus triples the count of an expert chosen in the last pass: neighbouring tokens route alike.
var freshBonus = math.Log2(3)

// recentBlocks remembers the latest blocks to be used that are not cyclic.
type recentBlocks struct {
	blocks [16]*Block
	next   int
}

func (r *recentBlocks) add(b *Block) {
	r.blocks[r.next], r.next = b, (r.next+1)%len(r.blocks)
}

func (p *Policy) fresh(b *Block) bool { return float64(p.clock-b.lastUse) <= 1.03*p.pace.pass }

func (b *Block) worth() float64 {
	if b.boosted {
		return b.heat + freshBonus
	}
	return b.heat
}

// leastLikely returns the level's evictable block that is not cyclic and is least worth keeping.
func (p *Policy) leastLikely(l *level) *Block {
	victim := p.coldest(l)
	if victim == nil || !victim.boosted {
		return victim
	}
	// Even the coldest was used in the last pass, so a pass does not fit, and LRU
	// would keep nothing. A block that was just used has a whole pass to wait, and
	// is ahead of the coldest by a use that the coldest has yet to be offered.
	most := p.pace.count(victim.heat) + justUsedLead
	for age := range len(p.recent.blocks) {
		b := p.recent.blocks[(p.recent.next+len(p.recent.blocks)-1-age)%len(p.recent.blocks)]
		if b == nil || !b.queued || !b.evictable() || b.cyclic || b.model.level != l {
			continue
		}
		if count := p.pace.count(b.heat); count < most {
			victim, most = b, count-nearTie
		}
	}
	return victim
}

const (
	justUsedLead = 1.25 // one use, and some for the jitter in decay
	nearTie      = 0.5  // the newest keeps its place against that much
)

// coldest catches up on what changed since blocks were queued. A block gets its
// bonus only when it would otherwise be evicted, so most never need to lose it.
func (p *Policy) coldest(l *level) *Block {
	for b := l.first(&l.boosted); b != nil && !p.fresh(b); b = l.first(&l.boosted) {
		l.remove(b)
		l.add(b)
	}
	for {
		switch b := l.byHeat.first(); {
		case b == nil:
			return nil
		case !b.evictable():
			l.remove(b)
		case !b.boosted && p.fresh(b):
			b.boosted = true
			l.boosted.push(b)
		case bandOf(b) != b.band:
			l.byHeat.remove(b)
			l.byHeat.push(b)
		default:
			return b
		}
	}
}
