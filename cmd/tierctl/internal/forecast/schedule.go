package forecast

import (
	"context"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/steps"
	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/schedule"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// Scheduled forecasts a model's schedule, with the store's own planner. Like a store
// that has moved nothing yet, it leaves the speeds to the planner.
type Scheduled struct {
	*Model
	parts []part // the steps, and then what is resident
}

// part is one of the schedule's groups.
type part struct {
	prefetch.Step // without its parcels
	tensors       []checkpoint.Tensor
	extents       layout.Extents
}

// Schedule returns the model in the steps that `tierctl run` gives it.
func (m *Model) Schedule() (*Scheduled, error) {
	opts, err := steps.Of(m.tensors)
	if err != nil {
		return nil, err
	}
	index := make(map[string]int, len(m.tensors))
	for i := range m.tensors {
		index[m.tensors[i].Name] = i
	}
	s := &Scheduled{Model: m}
	for _, g := range opts.Groups {
		p := part{Step: prefetch.Step{Fixed: slices.Contains(opts.Resident, g.Name), Sparse: slices.Contains(opts.Sparse, g.Name)}}
		for _, each := range g.Parts {
			t := m.tensors[index[each.Tensor]]
			if p.tensors = append(p.tensors, t); t.Bytes > 0 {
				p.extents, _ = p.extents.Append(t.File, t.Whole())
			}
		}
		p.Bytes = p.extents.Len()
		s.parts = append(s.parts, p)
	}
	return s, nil
}

// stepsFor returns the steps as a store with so much room for them would have them.
func (s *Scheduled) stepsFor(top int64) []prefetch.Step {
	steps := make([]prefetch.Step, len(s.parts))
	for i, p := range s.parts {
		steps[i] = p.Step
	}
	if s.packs != nil && !schedule.FitsRaw(steps, top) {
		for i, p := range s.parts {
			steps[i].Parcels = s.parcels(p, schedule.ParcelFor(top))
		}
	}
	return steps
}

// parcels are exact if the cache folder has the model, and else an estimate.
func (s *Scheduled) parcels(p part, most int64) (sizes []int64) {
	if !s.packs.Complete() {
		return pack.EstimateParcels(p.tensors, most)
	}
	if image := s.packs.Image(p.extents.Ranges(), most); image != nil {
		for _, parcel := range image.Parcels {
			sizes = append(sizes, parcel.Len)
		}
	}
	return sizes
}

// topFor returns what a schedule may take of the top tier under that budget.
func (s *Scheduled) topFor(budget int64) int64 {
	return s.room(Scenario{VRAM: budget, RAM: budget}) / s.device.Granule * s.device.Granule
}

// shelfFor returns what schedules may keep in RAM under that budget.
func (s *Scheduled) shelfFor(budget int64) int64 {
	if s.device.Integrated {
		return 0
	}
	return max(budget-pipeline.RingFor(0, budget), 0)
}

// leastFor returns about the least budget of the top tier that gives a plan which fits and is good enough.
func (s *Scheduled) leastFor(ram int64, enough func(prefetch.Schedule) bool) int64 {
	var all int64
	for _, p := range s.parts {
		all += p.Bytes + layout.Alignment
	}
	granule := s.device.Granule
	return s.withScratch(granule * int64(1+sort.Search(int(all/granule), func(n int) bool {
		top := int64(n+1) * granule
		plan, fits := prefetch.PlanSchedule(s.stepsFor(top), schedule.BudgetFor(top, s.shelfFor(ram), len(s.parts)), prefetch.Speeds{})
		return fits && enough(plan)
	})))
}

// LeastBudget returns about the least budget of the top tier that holds a schedule, beside that RAM budget.
func (s *Scheduled) LeastBudget(ram int64) int64 {
	return s.leastFor(ram, func(prefetch.Schedule) bool { return true })
}

// ResidentBudget returns about the least at which nothing streams.
func (s *Scheduled) ResidentBudget(ram int64) int64 {
	return s.leastFor(ram, func(plan prefetch.Schedule) bool { return plan.Link == 0 })
}

// shelved tells apart what schedules keep in RAM. Devices share what is the same.
type shelved struct {
	part    int
	parcels string
}

// Together is [Models.Together] for schedules, which are made in turn. It returns an [errs.ErrTooLarge] if one does not fit.
func (s *Scheduled) Together(ctx context.Context, scenario Scenario, budgets []int64) (sum *Forecast, each []*Forecast, err error) {
	shelf := map[shelved]int64{}
	for _, budget := range budgets {
		if scenario.VRAM = budget; ctx.Err() != nil {
			return nil, nil, context.Cause(ctx)
		}
		f, err := s.forecast(scenario, shelf)
		if err != nil {
			return nil, nil, err
		}
		each = append(each, f)
	}
	sum = sumOf(each, budgets)
	for _, bytes := range shelf {
		sum.LeastRAM += bytes
	}
	if sum.LeastRAM > 0 {
		sum.LeastRAM = host.LeastRAM(sum.LeastRAM + schedule.Slack(len(s.parts)))
	}
	return sum, each, nil
}

// forecast plans one device's schedule, and adds to the shelf what that keeps in RAM.
func (s *Scheduled) forecast(scenario Scenario, shelf map[shelved]int64) (*Forecast, error) {
	top := s.topFor(s.top(scenario))
	steps := s.stepsFor(top)
	var others int64 // on the shelf, and of no use here
	for piece, bytes := range shelf {
		if piece.parcels != "" && piece.parcels != fmt.Sprint(steps[piece.part].Parcels) {
			others += bytes
		}
	}
	plan, fits := prefetch.PlanSchedule(steps, schedule.BudgetFor(top, s.shelfFor(scenario.RAM)-others, len(steps)), prefetch.Speeds{})
	if what := "a schedule of " + errs.Quote(s.Name); !fits && plan.Top <= top && !s.device.Integrated {
		return nil, schedule.TooLargeForRAM(what, scenario.RAM, others+plan.RAM, len(steps))
	} else if !fits {
		return nil, errs.TooLarge(what, strings.ToUpper(s.topTier().String()), s.top(scenario), s.LeastBudget(scenario.RAM), "use leases")
	}

	granule := s.device.Granule
	status := tiered.HoldingStatus{Kind: "schedule", VRAMBytes: (max(plan.Top, 1) + granule - 1) / granule * granule, RAMBytes: plan.RAM, LinkBytes: plan.Link}
	inRAM := map[string]bool{}
	for i, place := range plan.Places {
		count := &status.StreamedBytes
		switch place.Residence {
		case prefetch.KeptRaw:
			count = &status.RawBytes
		case prefetch.KeptPacked:
			count = &status.PackedBytes
		case prefetch.StreamedPacked:
			var bytes int64
			for _, n := range steps[i].Parcels {
				bytes += n
			}
			shelf[shelved{i, fmt.Sprint(steps[i].Parcels)}] = ramcache.Cost(bytes)
		default:
			shelf[shelved{part: i}] = ramcache.Cost(steps[i].Bytes)
		}
		for _, t := range s.parts[i].tensors {
			*count += t.Bytes
			inRAM[t.Name] = count == &status.StreamedBytes || s.device.Host
		}
	}
	f := &Forecast{Traffic: Traffic{Uploaded: plan.Link}, Schedule: &status, busiestLink: plan.Link}
	for i := range s.layout.Groups {
		g := placeItems(&s.layout.Groups[i], inRAM)
		f.Groups, f.Placement = append(f.Groups, g), f.Placement.Plus(g.Placement)
	}
	return f, nil
}

func (s *Scheduled) topTier() stats.Tier {
	if s.device.Host {
		return stats.RAM
	}
	return stats.VRAM
}

func placeItems(of *layout.Group, inRAM map[string]bool) Group {
	g := Group{Name: of.Name, Bytes: of.Bytes()}
	for i := range of.Items {
		if item := &of.Items[i]; inRAM[item.Name] {
			g.RAM += item.Bytes()
		}
	}
	g.VRAM = g.Bytes - g.RAM
	return g
}
