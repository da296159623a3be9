package replay

import (
	"cmp"
	"iter"
	"slices"

	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/prefetch"
)

// device makes the calls on [prefetch.Slots] that an expert table makes in a graph, and keeps every dense group.
type device struct {
	*mixture
	top    *tier
	placed []placedLayer // as mixture.layers
	pools  [][]*pool     // of each model
	chosen []seat        // scratch
}

type pool struct {
	shape prefetch.SlotShape
	slots *prefetch.Slots // nil while it is empty
}

type placedLayer struct {
	*pool
	index int // among the pool's
}

// newDevice takes a budget that the mixture does not refuse.
func newDevice(top *tier) policy {
	m := top.trace.mixture
	d := &device{mixture: m, top: top, placed: make([]placedLayer, len(m.layers)), pools: make([][]*pool, len(m.dense))}
	for _, k := range m.kinds {
		layers := k.layers
		for _, shape := range prefetch.PlanSlots(k.ExpertKind, m.share(k, top.budget), 0) {
			p := &pool{shape: shape}
			for i, l := range layers[:shape.Layers] {
				d.placed[l] = placedLayer{p, i}
			}
			d.pools[k.model], layers = append(d.pools[k.model], p), layers[shape.Layers:]
		}
	}
	return d
}

func (d *device) apply(e event) bool {
	switch e.kind {
	case trace.Acquire:
		d.acquire(d.top.trace.groupsOf(e))
	case trace.Pin:
		d.keep(d.top.trace.groupsOf(e)...)
	case trace.Wake:
		d.keep(d.dense[e.subject]...)
	case trace.Sleep, trace.Unload:
		for _, g := range d.dense[e.subject] {
			d.top.states[g] = absent
		}
		for _, p := range d.pools[e.subject] {
			p.slots = nil
		}
	}
	return true
}

// keep loads the dense ones among some groups, into the room that was set aside for them.
func (d *device) keep(groups ...int32) {
	for _, g := range groups {
		if !d.top.trace.groups[g].expert && d.top.states[g] == absent {
			d.top.upload(g, false)
		}
	}
}

// acquire makes a call for each layer that is named.
func (d *device) acquire(groups []int32) {
	chosen := d.chosen[:0]
	for _, g := range groups {
		if d.top.trace.groups[g].expert {
			chosen = append(chosen, d.seats[g])
		} else {
			d.top.found[d.top.states[g]]++
			d.keep(g)
		}
	}
	d.chosen = chosen
	slices.SortFunc(chosen, func(a, b seat) int { return cmp.Or(cmp.Compare(a.layer, b.layer), cmp.Compare(a.number, b.number)) })
	for call := range stretches(chosen, func(s seat) int { return int(s.layer) }) {
		width := d.placed[call[0].layer].shape.Wave(len(call))
		for wave := range stretches(call, func(s seat) int { return int(s.number) / width }) {
			d.fetch(wave, width)
		}
	}
}

// fetch brings in a wave, which spans so many of its layer's experts.
func (d *device) fetch(wave []seat, width int) {
	l := d.placed[wave[0].layer]
	if l.slots == nil {
		l.slots = prefetch.NewSlots(l.shape)
	}
	wanted := make([]bool, l.shape.Experts)
	for _, s := range wave {
		wanted[s.number] = true
	}
	misses := l.slots.Choose(l.index, wanted, width == l.shape.Experts)
	d.top.found[absent] += int64(len(misses))
	d.top.found[resident] += int64(len(wave) - len(misses))
	for _, miss := range misses {
		d.top.upload(d.layers[wave[0].layer].experts[miss.Expert], false)
	}
}

// stretches yields the consecutive seats that have one key.
func stretches(seats []seat, key func(seat) int) iter.Seq[[]seat] {
	return func(yield func([]seat) bool) {
		for from, to := 0, 1; from < len(seats); to++ {
			if to == len(seats) || key(seats[to]) != key(seats[from]) {
				if !yield(seats[from:to]) {
					return
				}
				from = to
			}
		}
	}
}
