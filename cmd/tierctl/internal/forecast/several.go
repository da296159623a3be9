package forecast

import (
	"context"
	"slices"
)

// Together forecasts a pass on each of several devices at once, under these VRAM budgets and the rest of the scenario.
//
// Devices that keep in step stream the same blocks, so RAM holds those once and the disk is read once: both
// figures are those of the device with the least VRAM. Only experts, which each picks for itself, are read for each.
func (ms Models) Together(ctx context.Context, s Scenario, budgets []int64) (sum *Forecast, each []*Forecast, err error) {
	s.least = slices.Min(budgets)
	for i, budget := range budgets {
		if first := slices.Index(budgets, budget); first < i {
			each = append(each, each[first])
			continue
		}
		s.VRAM = budget
		f, err := ms.Forecast(ctx, s)
		if err != nil {
			return nil, nil, err
		}
		each = append(each, f)
	}
	return sumOf(each, budgets), each, nil
}

func sumOf(each []*Forecast, budgets []int64) *Forecast {
	least := slices.Index(budgets, slices.Min(budgets))
	total := *each[least]
	total.Groups = slices.Clone(total.Groups)
	for i, f := range each {
		if i == least {
			continue
		}
		total.Uploaded += f.Uploaded
		total.Read += f.routedRead
		total.busiestLink = max(total.busiestLink, f.busiestLink)
		total.Placement.VRAM += f.Placement.VRAM
		for g := range total.Groups {
			total.Groups[g].VRAM += f.Groups[g].VRAM
		}
	}
	return &total
}

// Seconds returns how long a pass keeps the busiest link and the disk busy, or zero for an unknown speed.
func (f *Forecast) Seconds(s Speeds) (link, disk float64) {
	return Traffic{f.busiestLink, f.Read}.Seconds(s)
}
