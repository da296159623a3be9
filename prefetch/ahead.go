package prefetch

import (
	"slices"

	"github.com/tierstore/tierstore/internal/size"
)

const (
	// lookahead is how many steps ahead a cursor looks.
	lookahead = 8
	// maxGroupsAhead is how many groups may be fetched ahead without a hint.
	maxGroupsAhead = 3
)

// newScan voids the cursor's marks on the blocks that it expected.
func (c *Cursor) newScan() {
	c.policy.scans++
	c.scan = c.policy.scans
}

// expected reports whether some cursor will soon need b.
func (p *Policy) expected(b *Block) bool {
	return b.wanted > 0 && slices.ContainsFunc(p.cursors, func(c *Cursor) bool { return c.scan == b.wanted })
}

// Advance fetches ahead what is hinted or predicted, as far as there is room,
// and gives up what no longer is. Call it after an acquire, a release or a hint.
func (c *Cursor) Advance() {
	if c.policy.absent == 0 && len(c.claims) == 0 {
		return
	}
	predicted := c.predict()
	c.newScan()
	if len(c.claims)+len(c.reads) > 0 {
		c.markHinted()
		for _, g := range predicted {
			c.mark(g)
		}
		c.abandon(func(b *Block) bool { return b.wanted != c.scan })
		c.newScan()
	}
	c.markHinted()
	for _, h := range c.hints {
		for _, g := range h.groups {
			if !c.fetchAhead(g, c.policy.budget.Top) {
				return
			}
		}
	}
	c.readFurther(predicted[c.fetchWindow(predicted):])
}

func (c *Cursor) mark(g *Group) {
	for _, b := range g.blocks {
		b.wanted = c.scan
	}
}

func (c *Cursor) markHinted() {
	for _, h := range c.hints {
		for _, g := range h.groups {
			c.mark(g)
		}
	}
}

// predict returns the coming cyclic groups, in order.
func (c *Cursor) predict() []*Group {
	groups := c.upcoming[:0]
	if c.history.following() {
		groups = c.history.predict(groups, lookahead)
	} else if g := c.latest; g != nil && g.cyclic && !g.model.dormant {
		rest := g.model.dense[g.place+1:]
		groups = append(groups, rest[:min(lookahead, len(rest))]...)
	}
	c.upcoming = slices.DeleteFunc(groups, func(g *Group) bool { return g.model.dormant || g.used && !g.cyclic })
	return c.upcoming
}

// fetchWindow fetches the first group that lacks anything, and then more, up to
// the window. It returns how many groups are now whole.
func (c *Cursor) fetchWindow(groups []*Group) int {
	fetching, limit := 0, c.policy.budget.Top
	for i, g := range groups {
		c.mark(g) // only now, so that a nearer group may take the room of a further one
		if c.streamedBytes(g) == 0 {
			continue
		}
		if fetching++; fetching == 2 {
			limit = c.window(groups)
		}
		if fetching > maxGroupsAhead || !c.fetchAhead(g, limit) {
			return i
		}
	}
	return len(groups)
}

// window returns how much may be fetched ahead. What a typical group streams keeps the link
// busy through one step, and a third more evens out the steps. It is no more than a
// group, since every byte of window is a byte that cannot stay resident.
func (c *Cursor) window(groups []*Group) int64 {
	whole, streamed := make([]int64, 0, lookahead), make([]int64, 0, lookahead)
	for _, g := range groups[:min(lookahead, len(groups))] {
		whole, streamed = append(whole, g.bytes), append(streamed, c.streamedBytes(g))
	}
	return min(size.Typical(streamed)*4/3, size.Typical(whole))
}

// streamedBytes returns how much of g is absent, or is here because c fetched it ahead.
func (c *Cursor) streamedBytes(g *Group) (n int64) {
	for _, b := range g.blocks {
		if !b.resident || b.claim == c && g.ahead {
			n += b.bytes
		}
	}
	return n
}

// fetchAhead fetches what g lacks while the claims stay within limit, and reports whether that was all.
func (c *Cursor) fetchAhead(g *Group, limit int64) bool {
	p := c.policy
	for _, b := range g.blocks {
		if b.resident {
			continue
		}
		if c.claimBytes+b.bytes > limit || !p.place(b, c.fetcher, true) {
			return false
		}
		p.presume(g)
		g.ahead, b.claim = true, c
		c.claims = append(c.claims, b)
		c.claimBytes += b.bytes
		c.fetcher.Fetch(g, b, true)
	}
	return true
}

// presume gives the blocks of a group that was never acquired a place in the queues.
func (p *Policy) presume(g *Group) {
	if g.used || g.lastUse == p.clock && g.period > 0 {
		return
	}
	period := max(g.model.firstPeriod(), 1)
	g.usage = usage{cyclic: !g.sparse, lastUse: p.clock, period: period, latest: period, longest: period, heat: p.pace.now - 1}
	for _, b := range g.blocks {
		if b.period == 0 {
			b.setUsage(g.usage)
		}
	}
}

// readFurther has the blocks that live on disk read into RAM, beyond the window.
func (c *Cursor) readFurther(groups []*Group) {
	for _, g := range groups {
		for _, b := range g.blocks {
			if b.resident || b.home != Disk || b.readAhead != nil {
				continue
			}
			if c.readBytes+b.bytes > c.policy.plan.readAhead || !c.fetcher.ReadAhead(b) {
				return
			}
			b.readAhead = c
			c.reads = append(c.reads, b)
			c.readBytes += b.bytes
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
