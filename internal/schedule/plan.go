package schedule

import (
	"context"
	"math"
	"slices"
	"sort"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
)

const (
	// A parcel is a 64th of the budget, so that the ring is a small part of it, but no more than a copy needs to fill the link.
	minParcel, maxParcel = 32 << 10, 32 << 20
	// wholeParcel lets what stays packed be decoded by one launch.
	wholeParcel = 1 << 30
	// measurable is how much the link must have moved for its speed to be known.
	measurable = 256 << 20
)

// ParcelFor returns the most that one copy of packed bytes carries, in a schedule of so many bytes.
func ParcelFor(top int64) int64 { return min(max(top/64, minParcel), maxParcel) }

// Slack returns the RAM that a schedule of so many groups may take beyond its plan's, since each piece is rounded up to pages.
func Slack(groups int) int64 { return int64(groups+1) * ramcache.Cost(1) }

// BudgetFor returns what a schedule of so many groups is planned with, given the room in each tier.
func BudgetFor(top, ram int64, groups int) prefetch.Budget {
	return prefetch.Budget{Top: top, RAM: max(ram-Slack(groups), 0)}
}

// FitsRaw reports whether the steps have no need of packing.
func FitsRaw(steps []prefetch.Step, top int64) bool {
	for _, step := range steps {
		top -= step.Bytes + layout.Alignment
	}
	return top >= 0
}

// TooLargeForRAM refuses a schedule of so many groups, with which RAM would have to keep so many bytes.
func TooLargeForRAM(what string, budget, kept int64, groups int) error {
	return errs.TooLarge(what, "RAM", budget, host.LeastRAM(kept+Slack(groups)), "raise the VRAM budget, or use leases, which can read from disk")
}

// plan decides where each group lives, and chooses its piece. places are by group.
func (s *Schedule) plan(ctx context.Context) (plan prefetch.Schedule, places []prefetch.Place, err error) {
	top, tooLarge, err := s.model.Room(s.Limit, s.Yields)
	if err != nil {
		return plan, nil, err
	}
	raw, packed, err := s.pieces(ctx, top)
	if err != nil {
		return plan, nil, err
	}
	steps, stepOf := s.stepsOf(raw, packed)
	all := slices.DeleteFunc(slices.Concat(raw, packed), func(p *host.Piece) bool { return p == nil })
	budget := BudgetFor(top, s.shelf.Room(all), len(s.Groups))
	plan, fits := prefetch.PlanSchedule(steps, budget, s.speeds())
	if !fits && plan.Top <= top && !s.port.Info().Integrated {
		seen := s.port.Counters.Snapshot()
		return plan, nil, TooLargeForRAM(s.String(), seen.RAMBudget, seen.RAMLeased+plan.RAM, len(s.Groups))
	} else if !fits {
		return plan, nil, tooLarge(s.String(), s.leastTop(steps, budget.RAM))
	}

	_, tenancy := s.model.Host()
	for i := range s.Groups {
		g, place := &s.Groups[i], plan.Places[stepOf[i]]
		switch g.Residence, g.piece = place.Residence, raw[i]; g.Residence {
		case prefetch.KeptRaw:
			g.piece = tenancy.Travelling(g.extents)
		case prefetch.StreamedPacked:
			g.piece = packed[i]
		case prefetch.KeptPacked:
			if g.piece = tenancy.Packed(g.extents, wholeParcel); g.piece == nil || g.piece.Len() > packed[i].Len() {
				g.piece = packed[i]
			}
		}
		places = append(places, place)
	}
	return plan, places, nil
}

// pieces returns each group raw and, where that gains and may be needed, packed.
func (s *Schedule) pieces(ctx context.Context, top int64) (raw, packed []*host.Piece, err error) {
	_, tenancy := s.model.Host()
	var steps []prefetch.Step
	for i := range s.Groups {
		g := &s.Groups[i]
		g.extents = g.Alone(s.model.Manifest().Tensors)
		raw, steps = append(raw, tenancy.Raw(g.extents)), append(steps, prefetch.Step{Bytes: g.extents.Len()})
	}
	packed = make([]*host.Piece, len(raw))
	if FitsRaw(steps, top) {
		return raw, packed, nil
	}
	if ok, err := tenancy.PackForHolding(ctx, s.Yields); !ok || err != nil {
		return raw, packed, err
	}
	for i := range packed {
		packed[i] = tenancy.Packed(s.Groups[i].extents, ParcelFor(top))
	}
	return raw, packed, nil
}

// stepsOf returns the order as the planner takes it, with the groups that are in no step after it, and the step that places each group.
func (s *Schedule) stepsOf(raw, packed []*host.Piece) (steps []prefetch.Step, stepOf []int) {
	uses := make([]int, len(s.Groups))
	for _, g := range s.Order {
		uses[g]++
	}
	order := slices.Clone(s.Order)
	for g, n := range uses {
		if n == 0 {
			order = append(order, g)
		}
	}
	steps, stepOf = make([]prefetch.Step, len(order)), slices.Repeat([]int{-1}, len(s.Groups))
	for i, g := range order {
		if stepOf[g] >= 0 {
			continue
		}
		group := &s.Groups[g]
		stepOf[g], steps[i] = i, prefetch.Step{Bytes: raw[g].Len(), Fixed: group.Fixed || uses[g] != 1, Sparse: group.Sparse, Rows: group.Rows}
		if packed[g] != nil {
			for _, parcel := range packed[g].Parcels {
				steps[i].Parcels = append(steps[i].Parcels, parcel.Len)
			}
		}
	}
	return steps, stepOf
}

// speeds has the link's as it was measured, if it has been.
func (s *Schedule) speeds() (speeds prefetch.Speeds) {
	if seen := s.port.Counters.Snapshot(); seen.BytesUploaded-seen.ScheduleUploads >= measurable && s.port.Kernels() != nil {
		speeds.Link = math.Exp2(math.Round(math.Log2(seen.UploadGBps() * 1e9))) // so that like devices plan alike, and share their RAM
	}
	return speeds
}

// leastTop returns about the least of the top tier that will do beside so much RAM.
func (s *Schedule) leastTop(steps []prefetch.Step, ram int64) int64 {
	granule, all := s.port.Info().Granule, int64(0)
	for _, step := range steps {
		all += step.Bytes + layout.Alignment
	}
	return granule * int64(sort.Search(int(all/granule)+1, func(n int) bool {
		_, fits := prefetch.PlanSchedule(steps, prefetch.Budget{Top: int64(n) * granule, RAM: ram}, s.speeds())
		return fits
	}))
}

func (s *Schedule) String() string { return "a schedule of " + errs.Quote(s.model.Name()) }
