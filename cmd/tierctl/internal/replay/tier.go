package replay

// residence is where a group stands in a tier.
type residence uint8

const (
	absent     residence = iota
	prefetched           // and not acquired since
	resident
)

// tier is the simulated VRAM. It keeps the score, the same way for every policy.
type tier struct {
	trace  *Trace
	budget int64
	used   int64
	states []residence

	found      [resident + 1]int64 // acquired groups, by where they stood
	totals     Result
	overflowed bool
}

func newTier(t *Trace, budget int64) *tier {
	return &tier{trace: t, budget: budget, states: make([]residence, len(t.groups))}
}

// reserve takes room for g, if there is that much.
func (t *tier) reserve(g int32) bool {
	bytes := t.trace.groups[g].bytes
	if bytes > t.budget-t.used {
		return false
	}
	t.used += bytes
	return true
}

// upload fills the room that was reserved for g.
func (t *tier) upload(g int32, ahead bool) {
	bytes := t.trace.groups[g].bytes
	t.totals.UploadedBytes += bytes
	t.overflowed = t.overflowed || t.totals.UploadedBytes < 0
	if t.states[g] = resident; ahead {
		t.states[g] = prefetched
		t.totals.PrefetchedBytes += bytes
	}
}

func (t *tier) evict(g int32) {
	bytes := t.trace.groups[g].bytes
	if t.states[g] == prefetched {
		t.totals.WastedBytes += bytes
	}
	t.used -= bytes
	t.states[g] = absent
}

// countHits is called before an acquire moves anything.
func (t *tier) countHits(groups []int32) {
	for _, g := range groups {
		if t.found[t.states[g]]++; t.states[g] == prefetched {
			t.states[g] = resident
		}
	}
}

func (t *tier) result() Result {
	r := t.totals
	if all := float64(t.found[absent] + t.found[prefetched] + t.found[resident]); all > 0 {
		r.HitRate = float64(t.found[prefetched]+t.found[resident]) / all
		r.ResidentRate = float64(t.found[resident]) / all
	}
	return r
}
