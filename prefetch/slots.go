package prefetch

import (
	"cmp"
	"slices"
)

// SlotShape is the size of a pool of experts. A slot holds one raw, as kernels read it. A cell
// holds one packed, and it is decoded into a slot for each use. Both are places, the slots first.
type SlotShape struct{ Layers, Experts, Slots, Cells int }

// Slots is the policy of an expert table. A GPU runs its twin, in internal/kernel/experts.cu,
// which must choose the same: so all is in integers, and every tie goes to the lower number.
//
// It evicts the expert that is likely to wait longest: the calls until its layer comes again, and
// then as many passes as its chance of being chosen implies.
type Slots struct {
	SlotShape
	experts []slotExpert // layer after layer
	places  []slotPlace
	calls   uint32
}

type slotExpert struct {
	heat       uint32 // how often it is chosen, of certain
	fresh      bool   // its layer's latest call chose it
	slot, cell int32  // places, or nowhere
}

type slotPlace struct {
	expert   int32
	borrowed bool   // by a call that does not learn
	call     uint32 // the latest to use it
}

// Nowhere stands for no place, and no expert.
const Nowhere = -1

const (
	certain     = 1 << 16
	heatDecay   = 5  // heat is an average over 2^5 calls
	freshShare  = 3  // of 16, the chance that a fresh expert gains
	leastChance = 64 // keeps a wait within 32 bits
)

// The urge to take a place. Any wait lies between held and spare.
const (
	held  = 0
	spare = 1<<32 - 2
	empty = 1<<32 - 1
)

// NewSlots returns an empty pool.
func NewSlots(shape SlotShape) *Slots {
	return &Slots{
		SlotShape: shape,
		experts:   slices.Repeat([]slotExpert{{slot: Nowhere, cell: Nowhere}}, shape.Layers*shape.Experts),
		places:    slices.Repeat([]slotPlace{{expert: Nowhere}}, shape.Slots+shape.Cells),
	}
}

// Transfer brings one of a layer's experts from RAM or from its cell, to a slot or a cell or both.
type Transfer struct {
	Expert     int
	FromRAM    bool
	Slot, Cell int // Cell counts from the first cell
}

// Slot returns where an expert lies raw, or Nowhere.
func (s *Slots) Slot(layer, expert int) int { return int(s.experts[layer*s.Experts+expert].slot) }

// Choose gives a slot to each expert of a layer that is wanted. They must be no more than the slots.
//
// It learns only from a whole call that wants at most half of them. Any other, such as a prompt's, takes
// what is empty, and beyond that borrows the coldest slots and then the same again.
func (s *Slots) Choose(layer int, wanted []bool, whole bool) (transfers []Transfer) {
	own := s.experts[layer*s.Experts:][:s.Experts]
	var chosen int
	for e := range own {
		if wanted[e] {
			if chosen++; own[e].slot == Nowhere {
				transfers = append(transfers, Transfer{Expert: e, FromRAM: own[e].cell == Nowhere})
			}
		}
	}
	learns := whole && 2*chosen <= s.Experts
	if learns {
		s.learn(own, wanted)
	}
	urges := s.urges(layer, wanted, false)
	slots := take(urges, 0, s.Slots, len(transfers))
	var others []victim
	if misses := countFunc(transfers, func(t Transfer) bool { return t.FromRAM }); s.Cells > 0 && learns {
		others = take(urges, 0, len(urges), misses)
	} else {
		others = slices.DeleteFunc(take(urges, s.Slots, len(urges), misses), func(v victim) bool { return v.urge != empty })
	}

	for _, v := range slices.Concat(slots, others) {
		s.vacate(v.place)
	}
	for i, t := range transfers {
		e := layer*s.Experts + t.Expert
		s.occupy(slots[i].place, e, !learns && slots[i].urge != empty)
		if t.FromRAM && len(others) > 0 {
			if others[0].place >= s.Slots { // or else a slot was freed, and this one keeps its own
				s.occupy(others[0].place, e, false)
			}
			others = others[1:]
		}
		transfers[i] = s.locate(t, e)
	}
	s.calls++
	for e := range own {
		if wanted[e] {
			s.places[own[e].slot].call = s.calls
		}
	}
	return transfers
}

// Ahead borrows places for at most so many wanted experts that have none, and leaves the latest call's slots alone.
func (s *Slots) Ahead(layer int, wanted []bool, most int) (transfers []Transfer) {
	for e, own := range s.experts[layer*s.Experts:][:s.Experts] {
		if wanted[e] && own.slot == Nowhere && own.cell == Nowhere && len(transfers) < most {
			transfers = append(transfers, Transfer{Expert: e, FromRAM: true})
		}
	}
	from := 0
	if s.Cells > 0 {
		from = s.Slots
	}
	victims := take(s.urges(layer, wanted, true), from, len(s.places), len(transfers))
	for i, v := range victims {
		e := layer*s.Experts + transfers[i].Expert
		s.vacate(v.place)
		s.occupy(v.place, e, v.urge != empty)
		transfers[i] = s.locate(transfers[i], e)
	}
	return transfers[:len(victims)]
}

func (s *Slots) learn(own []slotExpert, wanted []bool) {
	for i := range own {
		e := &own[i]
		if e.heat -= e.heat >> heatDecay; wanted[i] {
			e.heat += certain >> heatDecay
		}
		e.fresh = wanted[i]
		for _, place := range []int32{e.slot, e.cell} {
			if e.fresh && place != Nowhere {
				s.places[place].borrowed = false
			}
		}
	}
}

func (s *Slots) urges(layer int, wanted []bool, ahead bool) []uint32 {
	urges := make([]uint32, len(s.places))
	for i, p := range s.places {
		switch at, index := int(p.expert)/s.Experts, int(p.expert)%s.Experts; {
		case p.expert == Nowhere:
			urges[i] = empty
		case at == layer && wanted[index], ahead && i < s.Slots && p.call == s.calls:
			urges[i] = held
		case i < s.Slots && s.experts[p.expert].cell != Nowhere, p.borrowed:
			urges[i] = spare
		default:
			urges[i] = s.wait(s.experts[p.expert], (at-layer-1+s.Layers)%s.Layers+1)
		}
	}
	return urges
}

// wait is in 64ths of a call.
func (s *Slots) wait(e slotExpert, calls int) uint32 {
	chance := min(e.heat, certain) * (16 - freshShare) / 16
	if e.fresh {
		chance += certain / 16 * freshShare
	}
	return uint32(calls)*64 + uint32(s.Layers)*(64*certain/max(chance, leastChance)-64)
}

type victim struct {
	place int
	urge  uint32
}

// take returns up to n of the places in [from, to), the most urgent first, and marks them as held.
func take(urges []uint32, from, to, n int) (victims []victim) {
	for place := from; place < to && n > 0; place++ {
		if v := (victim{place, urges[place]}); v.urge != held && (len(victims) < n || v.urge > victims[n-1].urge) {
			at, _ := slices.BinarySearchFunc(victims, v, func(a, b victim) int { return cmp.Or(cmp.Compare(b.urge, a.urge), -1) })
			victims = slices.Insert(victims[:min(len(victims), n-1)], at, v)
		}
	}
	for _, v := range victims {
		urges[v.place] = held
	}
	return victims
}

func (s *Slots) vacate(place int) {
	if e := s.places[place].expert; e != Nowhere {
		*s.link(place, int(e)), s.places[place].expert = Nowhere, Nowhere
	}
}

func (s *Slots) occupy(place, expert int, borrowed bool) {
	*s.link(place, expert), s.places[place].expert, s.places[place].borrowed = int32(place), int32(expert), borrowed
}

// link returns where an expert notes that it has such a place.
func (s *Slots) link(place, expert int) *int32 {
	if place < s.Slots {
		return &s.experts[expert].slot
	}
	return &s.experts[expert].cell
}

func (s *Slots) locate(t Transfer, expert int) Transfer {
	t.Slot, t.Cell = int(s.experts[expert].slot), max(int(s.experts[expert].cell)-s.Slots, Nowhere)
	return t
}

func countFunc[T any](values []T, counts func(T) bool) (n int) {
	for _, v := range values {
		if counts(v) {
			n++
		}
	}
	return n
}
