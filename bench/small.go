package bench

import (
	"context"
	"strconv"

	"github.com/tierstore/tierstore/tiered"
)

const (
	// smallGroup is the size of a diffusion model's matrices. Remapping the blocks of such groups can take longer than their copies.
	smallGroup = 40_000_000
	// manyGroups scales that down for a small model.
	manyGroups = 180
)

// smallGroups is fromRAM for the same weights in many small groups.
func (s *suite) smallGroups(ctx context.Context) error {
	s.groups = regroup(s.info.Tensors, min(smallGroup, s.info.Bytes/manyGroups+1))
	defer func() { s.groups = nil }()
	return s.streamQuarter(ctx, "RAM tier to VRAM, small groups")
}

// regroup fills groups of up to limit bytes in turn. A larger tensor is cut into equal runs of rows.
func regroup(tensors []tiered.TensorInfo, limit int64) (groups []tiered.Group) {
	var room int64
	add := func(part tiered.Part, bytes int64) {
		if len(groups) == 0 || bytes > room {
			groups, room = append(groups, tiered.Group{Name: strconv.Itoa(len(groups))}), limit
		}
		last := &groups[len(groups)-1]
		last.Parts, room = append(last.Parts, part), room-bytes
	}
	for _, t := range tensors {
		if t.Bytes <= limit || len(t.Shape) < 2 {
			add(tiered.Part{Tensor: t.Name}, t.Bytes)
			continue
		}
		rows := t.Shape[0]
		for i, runs := int64(0), min((t.Bytes+limit-1)/limit, rows); i < runs; i++ {
			run := tiered.Slice{Start: i * rows / runs, Stop: (i + 1) * rows / runs}
			add(tiered.Part{Tensor: t.Name, Slice: &run}, t.Bytes/rows*(run.Stop-run.Start))
		}
	}
	return groups
}
