package prefetch

import (
	"cmp"
	"math"
	"slices"

	"github.com/tierstore/tierstore/internal/size"
)

// Home is where a block belongs between its uses.
type Home uint8

const (
	// Unplanned blocks have no known order: experts, and idle models. A cache may keep them in RAM.
	Unplanned Home = iota
	// Top blocks stay in the top tier, and deserve no RAM.
	Top
	// RAM blocks are streamed from RAM, which must keep them.
	RAM
	// Disk blocks are streamed from their files.
	Disk
)

// plan is the state behind the blocks' homes.
type plan struct {
	next      int64 // when to plan again
	ram       int64 // promised to blocks whose home is RAM
	readAhead int64 // how much one cursor may read ahead
	active    bool  // some block may have a home
	entries   []planEntry
}

type planEntry struct {
	block    *Block
	priority int
	period   int32
}

// PlannedRAM returns the bytes of RAM that cycles need for keeping, and for reading ahead.
func (p *Policy) PlannedRAM() (keep, readAhead int64) { return p.plan.ram, p.plan.readAhead }

// Roomy reports whether all models in use fit in the top tier together.
func (p *Policy) Roomy() bool { return p.bytes <= p.budget.Top }

func (p *Policy) replanSoon() { p.plan.next = 0 }

// homeless reports whether g would have a home if the plan were made now.
func (p *Policy) homeless(g *Group) bool {
	return g.cyclic && len(g.blocks) > 0 && g.blocks[0].home == Unplanned && p.budget.RAM > 0 && !p.Roomy()
}

// Windows, in typical groups. The streaming window is the group in use and at most one
// ahead. The plan allows for a little more, so that no block is thought
// resident and then read from disk on every pass.
const (
	plannedWindow    = 2.25
	plannedReadAhead = 2
)

// replan cuts the order of eviction at the budgets. It runs about once a pass,
// so its sort costs each acquire a logarithm.
func (p *Policy) replan() {
	groups, typical := p.collectCycles()
	p.plan.next, p.plan.ram, p.plan.readAhead = p.clock+max(groups, lookahead), 0, 0
	entries := p.plan.entries
	defer clear(entries)
	slices.SortFunc(entries, func(a, b planEntry) int {
		return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(a.period, b.period), cmp.Compare(b.block.rank, a.block.rank))
	})

	var cycles int64
	for _, e := range entries {
		cycles, e.block.listed = cycles+e.block.bytes, false
	}
	top := p.budget.Top - p.pinned
	if cycles > top {
		top -= int64(plannedWindow * float64(typical))
	}
	streamed := entries
	for ; len(streamed) > 0 && streamed[0].block.bytes <= top; streamed = streamed[1:] {
		top -= streamed[0].block.bytes
		p.rehome(streamed[0].block, Top)
	}
	p.planRAM(streamed, min(plannedReadAhead*typical, p.budget.RAM/2))
}

// planRAM keeps the first of the streamed blocks in RAM. If some are left for the disk, they get room to be read ahead.
func (p *Policy) planRAM(streamed []planEntry, readAhead int64) {
	var total int64
	for _, e := range streamed {
		total += p.ramCost(e.block)
	}
	room := p.budget.RAM
	if total > room {
		room, p.plan.readAhead = room-readAhead, readAhead
	}
	for _, e := range streamed {
		if cost := p.ramCost(e.block); p.plan.ram+cost <= room {
			p.plan.ram += cost
			p.rehome(e.block, RAM)
		} else {
			p.rehome(e.block, Disk)
		}
	}
}

func (p *Policy) ramCost(b *Block) int64 {
	if p.RAMCost != nil {
		return p.RAMCost(b)
	}
	return b.bytes
}

// collectCycles lists the blocks of live cycles in plan.entries, and unplans
// the others. It returns the number of dense groups and the size of a typical one.
func (p *Policy) collectCycles() (groups, typical int64) {
	p.plan.entries = p.plan.entries[:0]
	planning := p.budget.RAM > 0 && !p.Roomy()
	if !planning && !p.plan.active {
		return math.MaxInt32, 0 // nothing to do until a model or a budget changes
	}
	p.plan.active = planning
	var sizes []int64
	for _, m := range p.models {
		groups += int64(len(m.dense))
		for _, g := range m.dense {
			period, live := p.periodOf(g)
			if !live || !planning {
				continue
			}
			sizes = append(sizes, g.bytes)
			for _, b := range g.blocks {
				if !b.listed && !b.pinned {
					b.listed = true
					p.plan.entries = append(p.plan.entries, planEntry{b, m.level.priority, period})
				}
			}
		}
		for _, g := range m.dense {
			for _, b := range g.blocks {
				if !b.listed {
					p.rehome(b, Unplanned)
				}
			}
		}
	}
	return groups, size.Typical(sizes)
}

// periodOf reports whether g is in a live cycle. In a model's first pass, the groups still to come are.
func (p *Policy) periodOf(g *Group) (period int32, live bool) {
	m := g.model
	if m.dormant || !m.used {
		return 0, false
	}
	if !g.used {
		return m.firstPeriod(), p.clock-m.firstUse <= 2*int64(m.firstPeriod())
	}
	return g.period, g.cyclic && p.clock <= g.lastUse+2*int64(g.longest)
}

func (p *Policy) rehome(b *Block, home Home) {
	if b.home != home {
		b.home = home
		p.tiers.Rehome(b)
	}
}
