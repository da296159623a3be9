package top

import (
	"slices"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// cell is one place on a map: a group, or a run of them.
type cell struct {
	kind
	leased bool
}

type kind struct {
	tier   stats.Tier // the slowest that holds any of it
	partly bool       // the top tier holds some, but not all
	pinned bool
}

func cellOf(g tiered.GroupStatus, top stats.Tier) cell {
	tier, resident := min(max(g.Tier, top), stats.NVMe), g.VRAMBytes
	if top == stats.RAM {
		resident = g.RAMBytes
	}
	return cell{kind{tier: tier, partly: tier > top && resident > 0, pinned: g.Pinned}, len(g.Holders) > 0}
}

// fold returns one cell from each run of n: a leased one, if there is any.
//
// A vote in each run would hide hot experts, a minority everywhere. So fold
// dithers: a run shows whichever of its members' kinds has been passed over
// most, and each kind gets the share of the map that it has of the groups.
func fold(cells []cell, n int) []cell {
	owed := map[kind]int{}
	var folded []cell
	for run := range slices.Chunk(cells, n) {
		for _, c := range run {
			owed[c.kind]++
		}
		shown := slices.MaxFunc(run, func(a, b cell) int { return owed[a.kind] - owed[b.kind] })
		if i := slices.IndexFunc(run, func(c cell) bool { return c.leased }); i >= 0 {
			shown = run[i]
		}
		owed[shown.kind] -= len(run)
		folded = append(folded, shown)
	}
	return folded
}
