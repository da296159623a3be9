package prefetch

import (
	"cmp"
	"slices"
)

// choice is a residence for each step, and the room that it leaves the ring.
type choice struct {
	residences []Residence
	ring       int64
}

func (r Residence) packed() bool   { return r == KeptPacked || r == StreamedPacked }
func (r Residence) streamed() bool { return r == StreamedRaw || r == StreamedPacked }

// chooser holds a choice in the making.
type chooser struct {
	*planner
	choice
	movable []int // the steps that may stream
	spare   int64 // of the top tier; negative while too much is kept
}

func (p *planner) choose(sh shape) choice {
	c := chooser{planner: p, choice: choice{residences: make([]Residence, len(p.steps))}, spare: p.budget.Top - aligned(sh.slot)}
	for i, s := range p.steps {
		packed := p.packs(s, sh.slot)
		switch {
		case s.Sparse && sh.inRAM && s.Bytes > 0:
			c.residences[i] = ReadInRAM
			continue
		case packed:
			c.residences[i] = KeptPacked
		}
		if c.spare -= s.stored(packed); !s.Fixed && s.Bytes > p.tiny && s.largestMove(packed) <= sh.move {
			c.movable = append(c.movable, i)
		}
	}
	if c.spare < 0 {
		c.ring = aligned(int64(sh.depth * float64(sh.move)))
		c.spare -= c.ring
		c.spread(sh.paced)
		c.square()
	}
	c.unpack()
	return c.choice
}

func (c *chooser) stored(i int) int64 { return c.steps[i].stored(c.residences[i].packed()) }

func (c *chooser) stream(i int) {
	c.residences[i] += StreamedRaw - KeptRaw
	c.spare += c.stored(i)
}

func (c *chooser) keep(i int) {
	c.residences[i] -= StreamedRaw - KeptRaw
	c.spare -= c.stored(i)
}

// spread streams about as much in every stretch of the pass, so that the link and the caller stay busy together.
// Stretches are measured in bytes or, if paced, in the caller's time.
func (c *chooser) spread(paced bool) {
	length := func(i int) float64 {
		if paced {
			return float64(c.stored(i)) * c.steps[i].effort()
		}
		return float64(c.stored(i))
	}
	var all float64
	for _, i := range c.movable {
		all += length(i)
	}
	share, owed := float64(-c.spare)/max(all, 1), 0.0
	for _, i := range c.movable {
		bytes := float64(c.stored(i))
		if owed += share * length(i); owed >= bytes/2 {
			owed -= bytes
			c.stream(i)
		}
	}
}

// square mends what rounding has left: it streams until the rest fits, and then keeps what still does.
func (c *chooser) square() {
	slices.SortStableFunc(c.movable, func(a, b int) int { return cmp.Compare(c.stored(a), c.stored(b)) })
	if i := slices.IndexFunc(c.movable, func(i int) bool { return !c.residences[i].streamed() && c.spare+c.stored(i) >= 0 }); i >= 0 && c.spare < 0 {
		c.stream(c.movable[i])
	}
	for _, i := range slices.Backward(c.movable) {
		if c.spare < 0 && !c.residences[i].streamed() {
			c.stream(i)
		}
	}
	for _, i := range slices.Backward(c.movable) {
		if c.residences[i].streamed() && c.stored(i) <= c.spare {
			c.keep(i)
		}
	}
}

// unpack packs no more than the budget forces. Small steps go first, as each saves a launch.
func (c *chooser) unpack() {
	var packed []int
	for i, r := range c.residences {
		if r == KeptPacked {
			packed = append(packed, i)
		}
	}
	slices.SortStableFunc(packed, func(a, b int) int { return cmp.Compare(c.steps[a].Bytes, c.steps[b].Bytes) })
	for _, i := range packed {
		if more := c.steps[i].stored(false) - c.stored(i); more <= c.spare {
			c.residences[i], c.spare = KeptRaw, c.spare-more
		}
	}
}
