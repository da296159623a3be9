package replay

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/prefetch"
)

const (
	// maxSide bounds a kind's layers, and a layer's experts, since each call visits them all.
	maxSide = 1024
	// A trace may declare only the experts that it uses. So a layer is taken to have as many as
	// the widest of its kind, unless that has more than so many times its own. With maxBytes, that keeps sums in range.
	maxPadding = 4
)

// mixture is a trace as schedules and expert tables see it, whatever the budget.
type mixture struct {
	refusal string // why no budget gets a table
	kinds   []*expertKind
	layers  []*expertLayer // in order of first use
	seats   []seat         // of each group
	dense   [][]int32      // the groups of each model that are no experts, and are acquired or pinned

	// Each is the most of the models that are loaded at once.
	least int64 // the dense groups, and the fewest slots
	rest  int64 // the further slots that would hold every expert
}

// expertKind is a model's layers that may share slots.
type expertKind struct {
	prefetch.ExpertKind
	model  int32
	layers []int // in mixture.layers
}

type expertLayer struct {
	experts []int32 // by number
	used    bool
}

// seat is where an expert is in its layer.
type seat struct{ layer, number int32 }

// rest returns the bytes of all slots beyond the fewest.
func (k *expertKind) rest() int64 { return int64(k.Layers*k.Experts)*k.Raw - k.Least() }

// newMixture sorts the groups, given their names.
func newMixture(t *Trace, name func(group int32) string) *mixture {
	m := &mixture{seats: make([]seat, len(t.groups)), dense: make([][]int32, len(t.models))}
	m.findLayers(t, name)
	if m.refusal = m.findKinds(t, name); m.refusal == "" {
		m.measure(t)
	}
	return m
}

func (m *mixture) findLayers(t *Trace, name func(int32) string) {
	type key struct {
		model  int32
		prefix string
	}
	named, layerOf := map[key]*expertLayer{}, make([]*expertLayer, len(t.groups))
	for i, g := range t.groups {
		if own := name(int32(i)); g.expert {
			k := key{g.model, own[:strings.LastIndexByte(own, '.')+1]}
			if named[k] == nil {
				named[k] = new(expertLayer)
			}
			layerOf[i], named[k].experts = named[k], append(named[k].experts, int32(i))
		}
	}
	listed := make([]bool, len(t.groups))
	for _, e := range t.events {
		if e.kind != trace.Acquire && e.kind != trace.Pin {
			continue
		}
		for _, g := range t.groupsOf(e) {
			switch l, model := layerOf[g], t.groups[g].model; {
			case l == nil && !listed[g]:
				listed[g], m.dense[model] = true, append(m.dense[model], g)
			case l != nil && !l.used && e.kind == trace.Acquire:
				l.used, m.layers = true, append(m.layers, l)
			}
		}
	}
	for i, l := range m.layers {
		slices.SortFunc(l.experts, func(a, b int32) int { // 9 before 10
			return cmp.Or(cmp.Compare(len(name(a)), len(name(b))), cmp.Compare(name(a), name(b)))
		})
		for number, g := range l.experts {
			m.seats[g] = seat{int32(i), int32(number)}
		}
	}
}

// findKinds returns why there can be no table, if so.
func (m *mixture) findKinds(t *Trace, name func(int32) string) (refusal string) {
	if len(m.layers) == 0 {
		return "the trace acquires no experts"
	}
	widest := map[group]int{}
	for _, l := range m.layers {
		first := t.groups[l.experts[0]]
		if other := slices.IndexFunc(l.experts, func(g int32) bool { return t.groups[g] != first }); other >= 0 {
			return fmt.Sprintf("the experts %.200q and %.200q of one layer differ in size", name(l.experts[0]), name(l.experts[other]))
		}
		if first.bytes == 0 {
			return fmt.Sprintf("the expert %.200q has no bytes", name(l.experts[0]))
		}
		widest[first] = max(widest[first], len(l.experts))
	}
	type key struct {
		group
		experts int
	}
	found := map[key]*expertKind{}
	for i, l := range m.layers {
		at := key{t.groups[l.experts[0]], len(l.experts)}
		if widest[at.group] <= maxPadding*at.experts {
			at.experts = widest[at.group]
		}
		if found[at] == nil {
			found[at] = &expertKind{ExpertKind: prefetch.ExpertKind{Experts: at.experts, Raw: at.bytes}, model: at.model}
			m.kinds = append(m.kinds, found[at])
		}
		k := found[at]
		if k.Layers, k.layers = k.Layers+1, append(k.layers, i); max(k.Layers, k.Experts) > maxSide {
			return fmt.Sprintf("simulate takes at most %d layers that are alike, of at most as many experts", maxSide)
		}
	}
	return ""
}

// measure follows the models from their first declaration to their unloading.
func (m *mixture) measure(t *Trace) {
	type need struct{ least, rest int64 }
	needs := make([]need, len(t.models))
	for model, groups := range m.dense {
		for _, g := range groups {
			needs[model].least += t.groups[g].bytes
		}
	}
	for _, k := range m.kinds {
		needs[k.model].least += k.Least()
		needs[k.model].rest += k.rest()
	}
	var now need
	for _, e := range t.events {
		if e.kind == trace.Unload {
			now = need{now.least - needs[e.subject].least, now.rest - needs[e.subject].rest}
		} else if e.kind == trace.Declare && t.models[t.groups[e.subject].model][0] == e.subject {
			own := needs[t.groups[e.subject].model]
			now = need{now.least + own.least, now.rest + own.rest}
		}
		m.least, m.rest = max(m.least, now.least), max(m.rest, now.rest)
	}
}

// refuses returns why a budget gets no table, if so.
func (m *mixture) refuses(budget int64) string {
	if m.refusal == "" && budget < m.least {
		return fmt.Sprintf("the dense groups and the fewest slots need %s", size.FormatUp(m.least))
	}
	return m.refusal
}

// share divides what the dense groups leave among the kinds by their sizes, as a table does.
func (m *mixture) share(k *expertKind, budget int64) int64 {
	more := k.rest()
	if room := budget - m.least; room < m.rest {
		high, low := bits.Mul64(uint64(room), uint64(more))
		part, _ := bits.Div64(high, low, uint64(m.rest))
		more = int64(part)
	}
	return k.Least() + more
}
