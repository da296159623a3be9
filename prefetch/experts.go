package prefetch

import "math"

// Frequency alone misjudges experts in two ways. Both corrections are factors on the count of uses.
var (
	// freshBonus is for one chosen in the last pass: neighbouring tokens route alike.
	freshBonus = math.Log2(3)
	// justUsedPenalty is for one whose layer has just run, and which has a whole
	// pass to wait. It outweighs a pass of decay, so that when a large batch
	// chooses every expert in turn, a part stays resident where LRU would keep none.
	justUsedPenalty = math.Log2(1.15)
)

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
	if victim == nil {
		return nil
	}
	least := victim.worth() + justUsedPenalty - freshBonus
	for age := range len(p.recent.blocks) { // newest first, and it keeps its place against a near tie
		b := p.recent.blocks[(p.recent.next+len(p.recent.blocks)-1-age)%len(p.recent.blocks)]
		if b != nil && b.heat < least && b.queued && b.evictable() && !b.cyclic && b.model.level == l {
			victim, least = b, b.heat-justUsedPenalty
		}
	}
	return victim
}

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
