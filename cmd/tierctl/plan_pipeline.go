package main

import (
	"context"
	"fmt"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/size"
)

type plannedComponent struct {
	component
	Least     int64              `json:"min_vram_bytes"`
	Resident  int64              `json:"resident_vram_bytes"`
	Placement forecast.Placement `json:"placement"` // while all take turns
	// Alone is a pass of this one once the others have made way, as in a denoiser's steps.
	Alone forecast.Traffic `json:"alone"`
}

func (f *planFlags) findPipeline(ctx context.Context, con *console, path string) (*checkpoint.Pipeline, error) {
	opts, err := f.cache.reading(con)
	if err != nil {
		return nil, err
	}
	p, err := f.variant.find(ctx, con, path, opts)
	if p != nil && f.schedule {
		return nil, fmt.Errorf("%s is a pipeline, and a schedule is of one model; leave out --schedule, or give the path of a component, such as %s",
			p.Name, p.Components[0].Path)
	}
	return p, err
}

// planComponents divides the forecast among a pipeline's components, and puts their names before those of their groups.
func (r *planReport) planComponents(ctx context.Context, p *checkpoint.Pipeline, models forecast.Models, s forecast.Scenario) error {
	first := 0 // of the component's groups
	for i, m := range models {
		alone := models[i : i+1]
		f, _, err := alone.Together(ctx, s, r.vramBudgets())
		if err != nil {
			return err
		}
		c := plannedComponent{
			component: component{p.Components[i], m.Bytes},
			Least:     alone.LeastBudget(), Resident: alone.ResidentBudget(), Alone: f.Traffic,
		}
		for g := first; g < first+m.Groups(); g++ {
			name := c.qualify(r.Groups[g].Name)
			r.Groups[g].Name, r.tightest.Groups[g].Name = name, name
			c.Placement = c.Placement.Plus(r.Groups[g].Placement)
		}
		r.Components, first = append(r.Components, c), first+m.Groups()
	}
	return nil
}

func (r *planReport) renderComponents(p *page) {
	if len(r.Components) == 0 {
		return
	}
	rows := [][]string{componentHeadings("RESIDENT AT", "UPLOADS ALONE", "READS ALONE")}
	for _, c := range r.Components {
		rows = append(rows, c.cells(size.FormatUp(c.Resident), size.Format(c.Alone.Uploaded), size.Format(c.Alone.Read)))
	}
	p.table("llrrrr", rows)
}
