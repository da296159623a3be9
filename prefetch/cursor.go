package prefetch

import "slices"

// Fetcher moves blocks for one consumer.
type Fetcher interface {
	// Place sets room aside for b, or reports that something must be evicted first.
	Place(b *Block) bool
	// Busy reports whether evicting b would make this consumer wait for another one.
	Busy(b *Block) bool
	// Fetch starts filling a placed block for g, on demand or ahead of it.
	Fetch(g *Group, b *Block, ahead bool)
	// ReadAhead starts reading b from disk into RAM, or reports that there is no room.
	ReadAhead(b *Block) bool
	// Abandon says that a block fetched or read ahead is no longer expected.
	Abandon(b *Block)
}

// Cursor is one consumer's place in its order.
type Cursor struct {
	policy  *Policy
	fetcher Fetcher
	history history
	period  int32  // of the latest cyclic group
	latest  *Group // the latest dense group
	lastKey uint64
	hints   []hint
	active  int64 // when it last acquired or hinted

	scan       int64
	claims     []*Block // fetched ahead, in the order of need
	claimBytes int64
	reads      []*Block // read ahead
	readBytes  int64

	placed   []placement // scratch
	upcoming []*Group    // scratch
}

type placement struct {
	group *Group
	block *Block
}

// NewCursor returns the cursor of a new consumer.
func (p *Policy) NewCursor(f Fetcher) *Cursor {
	c := &Cursor{policy: p, fetcher: f}
	p.cursors = append(p.cursors, c)
	return c
}

// Close gives up what was fetched ahead.
func (c *Cursor) Close() {
	c.giveUp()
	c.policy.cursors = slices.DeleteFunc(c.policy.cursors, func(other *Cursor) bool { return other == c })
}

// Acquire holds the groups and fetches what they lack, and learns from it.
// If held blocks leave no room for them all, it fetches none and returns false.
func (c *Cursor) Acquire(groups []*Group) bool {
	if !c.reserve(groups) {
		return false
	}
	c.observe(groups)
	c.fetchPlaced(groups)
	return true
}

// Hold is Acquire for what is no part of the consumer's order, such as a pin.
func (c *Cursor) Hold(groups []*Group) bool {
	if !c.reserve(groups) {
		return false
	}
	for _, g := range groups {
		g.model.activate()
		c.policy.presume(g)
		g.lastUse = c.policy.clock // or what was just woken would be overdue
		for _, b := range g.blocks {
			b.lastUse = g.lastUse
		}
	}
	c.fetchPlaced(groups)
	return true
}

// Release undoes Acquire or Hold.
func (c *Cursor) Release(groups []*Group) {
	for _, g := range groups {
		for _, b := range g.blocks {
			c.policy.Unhold(b)
		}
	}
}

func (c *Cursor) reserve(groups []*Group) bool {
	p := c.policy
	for retried := false; ; retried = true {
		for _, g := range groups {
			for _, b := range g.blocks {
				p.Hold(b)
			}
		}
		fits := p.held <= p.budget.Top
		if fits && c.placeAll(groups) {
			return true
		}
		c.Release(groups)
		if !fits || retried {
			return false
		}
		// The bytes are there but the room is not: the groups' own blocks may be
		// strewn over more slabs than they need.
		for _, g := range groups {
			for _, b := range g.blocks {
				if b.resident && b.holds == 0 {
					p.Drop(b)
				}
			}
		}
	}
}

func (c *Cursor) placeAll(groups []*Group) bool {
	c.placed = c.placed[:0]
	for _, g := range groups {
		for _, b := range g.blocks {
			if b.resident {
				continue
			}
			if !c.policy.place(b, c.fetcher, false) {
				for _, undo := range c.placed {
					c.policy.Drop(undo.block)
				}
				return false
			}
			c.placed = append(c.placed, placement{g, b})
		}
	}
	return true
}

func (c *Cursor) fetchPlaced(groups []*Group) {
	for _, g := range groups {
		for _, b := range g.blocks {
			if b.claim != nil {
				b.claim.unclaim(b)
			}
		}
	}
	for _, todo := range c.placed {
		c.fetcher.Fetch(todo.group, todo.block, false)
	}
	clear(c.placed)
}

func (c *Cursor) observe(groups []*Group) {
	p := c.policy
	if c.repeats(groups) {
		c.active = p.clock
		return
	}
	p.clock++
	p.pace.tick()
	gap, verdict := c.history.add(groups, p.clock, p.denseGroups)
	for _, g := range groups {
		m := g.model
		if !m.used || m.dormant || p.clock-m.lastUse > lookahead && p.homeless(g) {
			p.replanSoon()
		}
		if !m.used {
			m.firstUse = p.clock
		}
		m.activate()
		m.used, m.lastUse = true, p.clock
		if g.sparse {
			p.use(g, 0, 0, neither)
			continue
		}
		p.use(g, gap, c.period, verdict)
		if c.latest = g; g.cyclic {
			c.period = g.period
		}
	}
	c.ageHints(groups)
	if c.active = p.clock; p.clock%idleCheck == 0 {
		p.retireIdleCursors()
	}
	if p.clock >= p.plan.next {
		p.replan()
	}
}

// repeats reports whether the consumer acquires the dense groups that it just
// did, as it does for each micro-batch. That is one step of a cycle, not a cycle of one step.
func (c *Cursor) repeats(groups []*Group) bool {
	before, plain := c.lastKey, true
	c.lastKey = 0
	for _, g := range groups {
		c.lastKey += g.id
		// While others run, time passes and the groups must not look idle.
		plain = plain && !g.sparse && !g.model.dormant && g.lastUse == c.policy.clock
	}
	return plain && c.lastKey == before
}

// idleCheck is how often, in acquires, idle cursors are looked for.
const idleCheck = 32

// retireIdleCursors frees what was fetched for consumers that have stopped while others run.
func (p *Policy) retireIdleCursors() {
	for _, c := range p.cursors {
		if p.clock-c.active > int64(2*p.denseGroups+8*len(p.cursors)) {
			c.giveUp()
		}
	}
}

func (c *Cursor) giveUp() {
	c.newScan()
	c.hints = nil
	c.abandon(func(*Block) bool { return true })
}

// unclaim leaves b in c.claims, which the next scan tidies.
func (c *Cursor) unclaim(b *Block) {
	b.claim = nil
	c.claimBytes -= b.bytes
	c.policy.requeue(b)
}

// abandon gives up the blocks fetched or read ahead that are unwanted.
func (c *Cursor) abandon(unwanted func(*Block) bool) {
	c.claims = slices.DeleteFunc(c.claims, func(b *Block) bool {
		if b.claim == c && unwanted(b) {
			c.unclaim(b)
			c.fetcher.Abandon(b)
		}
		return b.claim != c
	})
	c.reads = slices.DeleteFunc(c.reads, func(b *Block) bool {
		if b.readAhead == c && unwanted(b) {
			b.readAhead = nil
			c.readBytes -= b.bytes
			c.fetcher.Abandon(b)
		}
		return b.readAhead != c
	})
}

func (c *Cursor) forget(m *Model) {
	c.abandon(func(b *Block) bool { return b.model == m })
	for i := range c.hints {
		c.hints[i].groups = slices.DeleteFunc(c.hints[i].groups, func(g *Group) bool { return g.model == m })
	}
}
