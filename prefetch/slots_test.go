package prefetch_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/prefetch"
)

func wanting(experts int, chosen ...int) []bool {
	wanted := make([]bool, experts)
	for _, e := range chosen {
		wanted[e] = true
	}
	return wanted
}

// decode takes tokens through the layers. Each call has one favourite, of two, and one other expert.
func decode(s *prefetch.Slots, random *rand.Rand, tokens int) {
	for call := range tokens * s.Layers {
		s.Choose(call%s.Layers, wanting(s.Experts, random.IntN(2), 2+random.IntN(s.Experts-2)), true)
	}
}

func TestAPromptBorrowsTheSameSlotsInEachLayer(t *testing.T) {
	s := prefetch.NewSlots(prefetch.SlotShape{Layers: 8, Experts: 16, Slots: 48})
	decode(s, rand.New(rand.NewPCG(1, 1)), 100)
	borrowed, most := map[int]bool{}, 0
	for l := range s.Layers {
		transfers := s.Choose(l, slices.Repeat([]bool{true}, s.Experts), true)
		for _, transfer := range transfers {
			borrowed[transfer.Slot] = true
		}
		if most = max(most, len(transfers)); len(borrowed) != most {
			t.Fatalf("by layer %d it has borrowed %d slots, and no layer has needed more than %d", l, len(borrowed), most)
		}
	}
	for l := range s.Layers {
		if misses := s.Choose(l, wanting(s.Experts, 0, 1), true); len(misses) > 0 {
			t.Errorf("layer %d has lost favourites: %+v", l, misses)
		}
	}
}

func TestOnlyASmallWholeCallTeaches(t *testing.T) {
	for name, c := range map[string]struct {
		chosen         []int
		whole, teaches bool
	}{
		"half":     {[]int{1, 2, 3, 4}, true, true},
		"a prompt": {[]int{1, 2, 3, 4, 5}, true, false},
		"a wave":   {[]int{1, 2}, false, false},
	} {
		s := prefetch.NewSlots(prefetch.SlotShape{Layers: 1, Experts: 8, Slots: 6})
		for _, e := range []int{1, 2, 3, 4, 5, 0, 0, 0} {
			s.Choose(0, wanting(8, e), true)
		}
		for range 100 {
			s.Choose(0, wanting(8, c.chosen...), c.whole)
		}
		// Expert 0 is the hottest, unless those calls have cooled it.
		if s.Choose(0, wanting(8, 6, 7), true); (s.Slot(0, 0) == prefetch.Nowhere) != c.teaches {
			t.Errorf("%s: expert 0 has the slot %d", name, s.Slot(0, 0))
		}
	}
}

// LRU would never hit on any of these.
func TestACyclicScanKeepsItsShareOfSlots(t *testing.T) {
	const layers, experts, passes = 16, 16, 20
	for _, each := range []int{4, experts} { // chosen in a layer
		for _, percent := range []int{25, 50, 75} {
			s := prefetch.NewSlots(prefetch.SlotShape{Layers: layers, Experts: experts, Slots: layers * each * percent / 100})
			wanted, hits := slices.Concat(slices.Repeat([]bool{true}, each), make([]bool, experts-each)), 0
			for call := range (1 + passes) * layers {
				hits += each - len(s.Choose(call%layers, wanted, true))
			}
			if least := passes * (s.Slots - each); hits < least {
				t.Errorf("%d of each layer in %d slots: %d hits, want %d", each, s.Slots, hits, least)
			}
		}
	}
}

func TestTransfersPutEachWantedExpertInItsSlot(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		number := func(from, to int) int { return rapid.IntRange(from, to).Draw(t, "n") }
		s := prefetch.NewSlots(prefetch.SlotShape{Layers: number(1, 4), Experts: number(1, 8), Slots: number(1, 12), Cells: number(0, 12)})
		slots, cells := map[int][2]int{}, map[int][2]int{}
		carry := func(l int, transfers []prefetch.Transfer) {
			for _, transfer := range transfers {
				expert := [2]int{l + 1, transfer.Expert}
				if !transfer.FromRAM && cells[transfer.Cell] != expert || transfer.Slot >= s.Slots || transfer.Cell >= s.Cells {
					t.Fatalf("layer %d: %+v", l, transfer)
				}
				slots[transfer.Slot], cells[transfer.Cell] = expert, expert
			}
		}
		for range 40 {
			l, chosen := number(0, s.Layers-1), rapid.SliceOfN(rapid.IntRange(0, s.Experts-1), 0, s.Slots).Draw(t, "chosen")
			carry(l, s.Choose(l, wanting(s.Experts, chosen...), number(0, 3) > 0))
			next := number(0, s.Layers-1)
			carry(next, s.Ahead(next, slices.Repeat([]bool{true}, s.Experts), number(0, 3)))
			for _, e := range chosen {
				if slot := s.Slot(l, e); slot == prefetch.Nowhere || slots[slot] != [2]int{l + 1, e} {
					t.Fatalf("expert %d of layer %d has the slot %d, which holds %v", e, l, slot, slots[slot])
				}
			}
		}
	})
}

func TestPoolsStayWithinTheirLimits(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for range 20_000 {
		k := prefetch.ExpertKind{Layers: 1 + random.IntN(100), Experts: 1 + random.IntN(1<<random.IntN(12)), Raw: 100 + random.Int64N(1<<24)}
		k.Packed = k.Raw * int64(random.IntN(2)*(60+random.IntN(39))) / 100
		all := k.Layers * k.Experts
		bytes := k.Least() + random.Int64N(int64(all)*k.Raw*5/4)
		pools := prefetch.PlanSlots(k, bytes, random.IntN(2)*random.IntN(all))
		layers, slots, taken := 0, 0, int64(0)
		for _, p := range pools {
			layers, slots, taken = layers+p.Layers, slots+p.Slots, taken+int64(p.Slots)*k.Raw+int64(p.Cells)*k.Packed
			wave := p.Wave(k.Experts)
			if p.Layers < 1 || p.Slots >= 1024 || p.Slots < min(2, k.Experts) || wave > p.Slots || wave < k.Experts && 2*wave > p.Slots {
				t.Fatalf("%+v in %d bytes has the pool %+v, with waves of %d", k, bytes, p, wave)
			}
		}
		wastes := k.Packed == 0 && k.Experts < 1024 && slots != min(all, int(bytes/k.Raw))
		if layers != k.Layers || taken > bytes || wastes {
			t.Fatalf("%+v in %d bytes takes %d, as %+v", k, bytes, taken, pools)
		}
	}
}

func TestCellsAreMadeOnlyWhereTheyHoldMore(t *testing.T) {
	k := prefetch.ExpertKind{Layers: 4, Experts: 8, Raw: 10, Packed: 5}
	for _, c := range []struct{ bytes, leastSlots, slots, cells int }{
		{100, 0, 10, 0}, {160, 0, 8, 16}, {160, 12, 12, 8}, {160, 16, 16, 0}, {300, 0, 20, 20}, {320, 0, 32, 0},
	} {
		want := []prefetch.SlotShape{{Layers: 4, Experts: 8, Slots: c.slots, Cells: c.cells}}
		if got := prefetch.PlanSlots(k, int64(c.bytes), c.leastSlots); !slices.Equal(got, want) {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}
