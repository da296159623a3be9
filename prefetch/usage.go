package prefetch

import (
	"cmp"
	"math"
	"slices"
)

const (
	// halfLife is that of an expert's frequency, in passes.
	halfLife = 8
	// samePeriod is the ratio within which two periods count as one cycle's.
	samePeriod = 1.4

	// A group's confidence rises by one when it was predicted and falls by two when it was not.
	trusted = 3
	doubted = 1
)

// usage is what is known of how often something is used.
type usage struct {
	lastUse int64
	heat    float64 // log2 of the sum of 2^t over its uses, t in half-lives; it never needs decaying
	period  int32   // acquires between uses, the very same number for a whole cycle
	latest  int32   // the latest gap, or the period if that is longer
	longest int32   // the longest of the latest gaps
	cyclic  bool

	// A block's own, here because there is room.
	queued, boosted bool
}

// pace turns acquires into half-lives.
type pace struct {
	pass float64 // acquires in a pass: a low quantile of all gaps between uses
	now  float64
}

func (p *pace) tick() {
	if p.pass > 0 {
		p.now += 1 / (halfLife * p.pass)
	}
}

func (p *pace) sample(gap int64) {
	const quantile, step = 0.15, 0.02
	switch {
	case p.pass == 0:
		p.pass = float64(gap)
	case float64(gap) < p.pass:
		p.pass *= 1 - step*(1-quantile)
	default:
		p.pass *= 1 + step*quantile
	}
}

// count returns the decayed number of uses behind a heat.
func (p *pace) count(heat float64) float64 { return math.Exp2(heat - p.now) }

// distance returns the acquires between uses that a block's heat implies.
func (p *Policy) distance(b *Block) float64 {
	pass := cmp.Or(p.pace.pass, float64(2*p.denseGroups+1))
	return halfLife * pass / math.Ln2 / p.pace.count(b.heat)
}

// use notes an acquire of g. gap is the time since the same consumer last
// acquired it, if known, and before is the period of that consumer's last cyclic group.
func (p *Policy) use(g *Group, gap int64, before int32, verdict verdict) {
	if gap == 0 && g.used {
		gap = p.clock - g.lastUse
	}
	switch {
	case !g.used:
		g.heat = p.pace.now
		g.period = g.model.firstPeriod()
		g.latest, g.longest = g.period, g.period
	case gap > 0:
		p.pace.sample(gap)
		g.heat = p.pace.now + math.Log2(1+math.Exp2(g.heat-p.pace.now))
		g.confidence = min(max(g.confidence+int8(verdict), 0), trusted)
		g.learnPeriod(int32(min(gap, math.MaxInt32)), before)
	}
	g.used, g.lastUse, g.ahead = true, p.clock, false
	g.cyclic = !g.sparse && g.confidence > doubted
	for _, b := range g.blocks {
		if b.setUsage(g.usage); !g.cyclic {
			p.recent.add(b)
		}
	}
}

// setUsage is for a block that is not evictable just now. The queues put up with keys that have risen, but no other change.
func (b *Block) setUsage(u usage) {
	if b.queued && (u.cyclic != b.cyclic || u.heat < b.heat || u.cyclic && (u.period != b.period || u.due() < b.due())) {
		b.model.level.remove(b)
	}
	u.queued, u.boosted = b.queued, b.boosted
	b.usage = u
}

// learnPeriod takes the shortest recent gap, so that one idle spell does not
// count, and snaps it to the cycle's so that jitter does not break ties.
func (g *Group) learnPeriod(gap, before int32) {
	if g.gaps[0] == 0 {
		g.gaps = [3]int32{gap, gap, gap}
	}
	g.gaps = [3]int32{gap, g.gaps[0], g.gaps[1]}
	g.longest = slices.Max(g.gaps[:])
	switch shortest := slices.Min(g.gaps[:]); {
	case near(shortest, before):
		g.period = before
	case !near(shortest, g.period):
		g.period = shortest
	}
	g.latest = max(gap, g.period)
}

func near(a, b int32) bool { return float64(max(a, b)) <= samePeriod*float64(min(a, b)) }

// firstPeriod guesses at a pass: each dense group once, and after each its experts.
func (m *Model) firstPeriod() int32 {
	if m.isSparse {
		return 2 * int32(len(m.dense))
	}
	return int32(len(m.dense))
}

// due is the time after which a cyclic block may have been left behind.
func (u *usage) due() int64 { return u.lastUse + int64(u.latest)*9/8 }

// overdue is slower to give up on the model that is running, where a long pass is the likelier cause.
func (p *Policy) overdue(u *usage, m *Model) bool {
	if m.lastUse >= p.clock-1 {
		return p.clock > u.lastUse+2*int64(u.longest)
	}
	return p.clock > u.due()
}
