package prefetch

import "slices"

const (
	// hintPatience is how many acquires may pass a hint by before it lapses.
	hintPatience = 8
	// maxHints bounds the work of a scan, whatever the engine sends.
	maxHints = 256
)

type hint struct {
	groups []*Group // not yet acquired
	idle   int
	begun  bool
}

// Hint says that the consumer will soon acquire the groups, in this order.
// What is left of a hint lapses when the consumer acquires from a later one,
// turns from it to something else, or ignores it for eight acquires.
// No groups at all withdraw every hint.
func (c *Cursor) Hint(groups []*Group) {
	if len(groups) == 0 {
		c.hints = nil
		return
	}
	c.active = c.policy.clock
	for _, g := range groups {
		g.model.activate()
	}
	if len(c.hints) == maxHints {
		c.hints = slices.Delete(c.hints, 0, 1)
	}
	c.hints = append(c.hints, hint{groups: slices.Clone(groups)})
}

func (c *Cursor) ageHints(acquired []*Group) {
	if len(c.hints) == 0 {
		return
	}
	taken := make(map[*Group]bool, len(acquired))
	for _, g := range acquired {
		taken[g] = true
	}
	first := -1
	for i := range c.hints {
		h := &c.hints[i]
		before := len(h.groups)
		h.groups = slices.DeleteFunc(h.groups, func(g *Group) bool { return taken[g] })
		if h.idle++; len(h.groups) < before {
			h.idle, h.begun = 0, true
			if first < 0 {
				first = i
			}
		}
	}
	if first >= 0 {
		for i := first + 1; i < len(c.hints); i++ {
			c.hints[i].idle = 0 // the consumer is on its way there
		}
		c.hints = slices.Delete(c.hints, 0, first)
	}
	c.hints = slices.DeleteFunc(c.hints, func(h hint) bool {
		return len(h.groups) == 0 || h.idle >= hintPatience || h.begun && h.idle > 0
	})
}
