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

// bounded is a Fetcher whose consumer may have only so much resident.
type bounded interface {
	// Exceeds reports whether placing b would take it past that.
	Exceeds(b *Block) bool
	// Owns reports whether evicting b would help.
	Owns(b *Block) bool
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

// Cycle returns the order that the consumer has been seen to repeat, from the group that comes next, or else nil.
func (c *Cursor) Cycle() (groups []*Group) {
	if h := &c.history; h.following() {
		for _, s := range h.steps[len(h.steps)-h.lag:] {
			groups = append(groups, s.groups...)
		}
	}
	return groups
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
