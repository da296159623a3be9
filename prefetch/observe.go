package prefetch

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
