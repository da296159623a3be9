package prefetch

import "sort"

// maxSlots keeps a pool below the 1,024 groups that grouped kernels take.
const maxSlots = 1023

// ExpertKind is some layers whose experts are alike.
type ExpertKind struct {
	Layers, Experts int
	// Raw is the size of a slot, and Packed that of a cell, or zero if there can be none.
	Raw, Packed int64
}

// Least returns what the kind needs at the very least: a slot for each of two waves.
func (k ExpertKind) Least() int64 { return int64(min(2, k.Experts)) * k.Raw }

// PlanSlots divides so many bytes, no fewer than k.Least, among pools of consecutive layers.
// Unless that leaves too little for cells, it makes a layer's experts' worth of slots, or else the least that is given.
func PlanSlots(k ExpertKind, bytes int64, leastSlots int) (pools []SlotShape) {
	all := k.Layers * k.Experts
	slots, cells := int(min(bytes/k.Raw, int64(all))), 0
	if fewest := max(k.Experts, leastSlots); k.Packed > 0 && slots < all && fewest < slots && fewest <= maxSlots {
		cellsBeside := func(slots int) int { return int((bytes - int64(slots)*k.Raw) / k.Packed) }
		// Pack no more than the budget forces. A prompt borrows a layer's worth of slots.
		most := fewest + sort.Search(slots-fewest, func(n int) bool { return cellsBeside(fewest+n+1) < all-(fewest+n+1)+k.Experts })
		if cellsBeside(most) >= k.Experts {
			slots, cells = most, min(cellsBeside(most), all)
		}
	}
	count := 1
	for count < k.Layers && slots*((k.Layers+count-1)/count) > maxSlots*k.Layers {
		count++
	}
	share := func(total, layers int) int { return total * layers / k.Layers }
	for i := range count {
		from, to := k.Layers*i/count, k.Layers*(i+1)/count
		pools = append(pools, SlotShape{
			Layers: to - from, Experts: k.Experts,
			Slots: min(share(slots, to)-share(slots, from), maxSlots), Cells: share(cells, to) - share(cells, from),
		})
	}
	return pools
}

// Wave returns how many experts of a layer go into one wave, for a call with so many choices. Two waves fit at once.
func (s SlotShape) Wave(choices int) int {
	if min(choices, s.Experts) <= s.Slots {
		return s.Experts
	}
	return max(s.Slots/2, 1)
}
