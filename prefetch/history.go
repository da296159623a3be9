package prefetch

import "slices"

// verdict says whether an acquire was foreseen. Its value is the change in confidence.
type verdict int

const (
	foreseen   verdict = 1
	neither    verdict = 0
	unforeseen verdict = -2
)

const (
	minHistory = 4096
	// chunkGroups is how many group pointers are allocated at a time.
	chunkGroups = 1024
)

// history predicts a consumer's acquires as a compressor would: it expects the
// past to repeat at a fixed lag, and when that fails, takes the lag to the last
// time the same acquire came. Leaving an inner cycle so finds the lag of the
// outer one, which then predicts both.
type history struct {
	steps  []step
	latest map[uint64]int // index of the latest step with a key
	lag    int
	misses int // steps in a row that were never seen before
	chunk  []*Group
}

// step is the dense groups of one acquire.
type step struct {
	key    uint64
	time   int64
	groups []*Group
}

// add notes an acquire, and returns the time since the last one like it, or zero.
func (h *history) add(groups []*Group, now int64, known int) (gap int64, v verdict) {
	s := h.newStep(groups, now)
	if len(s.groups) == 0 {
		return 0, neither
	}
	if len(h.steps) >= max(minHistory, 4*known) {
		h.dropOlderHalf()
	}
	here := len(h.steps)
	before, seen := h.latest[s.key]
	switch expecting := h.following(); {
	case !seen:
		v = unforeseen // in other company; a first use is not judged
		h.misses++
	case h.lag > 0 && h.steps[here-h.lag].key == s.key:
		v, h.misses = foreseen, 0
	case expecting:
		v, h.lag, h.misses = unforeseen, here-before, 0
	default:
		h.lag, h.misses = here-before, 0
	}
	if seen {
		gap = now - h.steps[before].time
	}
	if h.latest == nil {
		h.latest = map[uint64]int{}
	}
	h.steps, h.latest[s.key] = append(h.steps, s), here
	return gap, v
}

func (h *history) newStep(groups []*Group, now int64) step {
	if cap(h.chunk) < len(groups) {
		h.chunk = make([]*Group, 0, max(chunkGroups, len(groups)))
	}
	s := step{time: now, groups: h.chunk}
	for _, g := range groups {
		if !g.sparse {
			s.key += g.id
			s.groups = append(s.groups, g)
		}
	}
	h.chunk = s.groups[len(s.groups):]
	return s
}

func (h *history) dropOlderHalf() {
	half := len(h.steps) / 2
	h.steps = slices.Delete(h.steps, 0, half)
	clear(h.latest)
	for i, s := range h.steps {
		h.latest[s.key] = i
	}
	if h.lag > len(h.steps) {
		h.lag = 0
	}
}

// following reports whether the lag can be trusted. One strange step is let pass.
func (h *history) following() bool { return h.lag > 0 && h.misses < 2 }

// predict appends the groups of up to n coming steps, stopping short of the present one's return.
func (h *history) predict(groups []*Group, n int) []*Group {
	for _, s := range h.steps[len(h.steps)-h.lag:][:min(n, h.lag-1)] {
		groups = append(groups, s.groups...)
	}
	return groups
}
