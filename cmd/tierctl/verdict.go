package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// warmPasses come before the steady ones: the first loads the model, and the second fills RAM.
const warmPasses = 2

// What can limit a pass.
const (
	limitCompute = "compute"
	limitLink    = "link"
	limitDisk    = "disk"
	limitHost    = "host"
	limitUnknown = "unknown"
)

// verdict says what limits a run. Times are means over the steady passes.
type verdict struct {
	Limit   string  `json:"limit"`
	Summary string  `json:"summary"`
	Passes  int     `json:"steady_passes"`
	Seconds float64 `json:"pass_seconds"`
	// Busy times overlap, so they may add up to more than a pass.
	Busy struct {
		Compute float64 `json:"compute"`
		Link    float64 `json:"link"`
		Disk    float64 `json:"disk"`
	} `json:"busy_seconds"`
	Stalls struct {
		VRAM float64 `json:"vram"`
		RAM  float64 `json:"ram"`
		NVMe float64 `json:"nvme"`
	} `json:"stall_seconds"`
	Upgrades []upgrade `json:"more_memory"`

	speeds forecast.Speeds
}

// upgrade is what a larger budget would buy.
type upgrade struct {
	Flag   string `json:"flag"`
	Budget int64  `json:"budget_bytes"`
	forecast.Traffic
	Seconds float64 `json:"min_pass_seconds"` // zero if only the host would limit it
}

// meanDevice divides among n devices what each does beside the others, so that it compares with the time of a pass.
func meanDevice(s stats.Snapshot, n int) stats.Snapshot {
	s.BytesUploaded /= uint64(n)
	for _, d := range []*time.Duration{&s.UploadTime, &s.VRAMStallTime, &s.RAMStallTime, &s.NVMeStallTime} {
		*d /= time.Duration(n)
	}
	return s
}

// judge finds the limit of n steady passes, given their total time, the store's figures over them, and the compute in one.
func judge(n int, seconds float64, s stats.Snapshot, compute time.Duration) *verdict {
	v := &verdict{Limit: limitUnknown, Upgrades: []upgrade{}}
	if n < 1 {
		v.Summary = fmt.Sprintf("too few passes to be steady; give --passes %d or more", warmPasses+1)
		return v
	}
	mean := func(d time.Duration) float64 { return d.Seconds() / float64(n) }
	v.Passes, v.Seconds = n, seconds/float64(n)
	v.speeds = forecast.Speeds{Link: s.UploadGBps() * 1e9, Disk: s.NVMeGBps() * 1e9}
	busy, stalls := &v.Busy, &v.Stalls
	busy.Compute, busy.Link, busy.Disk = compute.Seconds(), mean(s.UploadTime), mean(s.NVMeTime)
	stalls.VRAM, stalls.RAM, stalls.NVMe = mean(s.VRAMStallTime), mean(s.RAMStallTime), mean(s.NVMeStallTime)
	if s.UploadsUnmeasured > 0 {
		busy.Link = max(busy.Link, stalls.RAM)
	}

	// Stalls cannot choose between the link and the disk: a block from disk also waits for the link.
	busiest := max(busy.Compute, busy.Link, busy.Disk)
	waitedForBytes := min(stalls.RAM+stalls.NVMe, busy.Link+busy.Disk)
	share := fmt.Sprintf("busy for %.0f%% of a steady pass of %s", min(100*busiest/v.Seconds, 100), briefSeconds(v.Seconds))
	switch {
	case max(busiest, busy.Compute+waitedForBytes) < v.Seconds/2:
		v.Limit, v.Summary = limitHost, "the host is the limit: compute, link and disk explain under half of a steady pass of "+briefSeconds(v.Seconds)
	case busiest == busy.Compute:
		v.Limit, v.Summary = limitCompute, "compute is the limit, "+share
	case busiest == busy.Link:
		v.Limit, v.Summary = limitLink, "the link is the limit, "+share
	default:
		v.Limit, v.Summary = limitDisk, "the disk is the limit, "+share
	}
	return v
}

// advise forecasts the budgets worth having: the RAM that silences a disk that is the limit, the
// top tier in which nothing streams, and one halfway there.
func (v *verdict) advise(ctx context.Context, path string, device vram.Info, flags *storeFlags, s setup) error {
	if v.Limit == limitCompute || v.Limit == limitUnknown || v.speeds == (forecast.Speeds{}) {
		return nil
	}
	model, err := flags.forecast(ctx, path, device)
	if err != nil {
		return err
	}
	defer model.Close()
	alone := forecast.Models{model}
	together, resident := alone.Together, alone.ResidentBudget()
	if flags.schedule {
		scheduled, err := model.Schedule()
		if err != nil {
			return err
		}
		together, resident = scheduled.Together, scheduled.ResidentBudget(s.RAM)
	}
	now := forecast.Scenario{VRAM: s.smallest().VRAM, RAM: s.RAM}
	try := func(flag string, budget int64) error {
		scenario, budgets := now, s.vramBudgets()
		if flag == "--vram" {
			budgets = slices.Repeat([]int64{budget}, len(budgets))
		} else {
			scenario.RAM = budget
		}
		f, _, err := together(ctx, scenario, budgets)
		if err == nil {
			link, disk := f.Seconds(v.speeds)
			v.Upgrades = append(v.Upgrades, upgrade{flag, budget, f.Traffic, max(v.Busy.Compute, link, disk)})
		}
		return err
	}
	if v.Busy.Disk > 0 && !device.Host {
		quiet, err := alone.QuietRAM(ctx, now)
		if err == nil && quiet > s.RAM {
			err = try("--ram", quiet)
		}
		if err != nil {
			return err
		}
	}
	_, flag, budget := s.top()
	if budget >= resident {
		return nil
	}
	if err := try(flag, budget+(resident-budget)/2); err != nil {
		return err
	}
	return try(flag, resident)
}

func (v *verdict) render(p *page, host bool) {
	p.linef("")
	p.linef("Verdict  %s", v.Summary)
	if v.Limit == limitUnknown {
		return
	}
	busy, stalls := v.Busy, v.Stalls
	if host {
		p.linef("Busy     compute %s, disk %s a pass", briefSeconds(busy.Compute), briefSeconds(busy.Disk))
		p.linef("Stalls   RAM %s, disk %s a pass", briefSeconds(stalls.RAM), briefSeconds(stalls.NVMe))
	} else {
		p.linef("Busy     compute %s, link %s, disk %s a pass", briefSeconds(busy.Compute), briefSeconds(busy.Link), briefSeconds(busy.Disk))
		p.linef("Stalls   VRAM %s, RAM %s, disk %s a pass", briefSeconds(stalls.VRAM), briefSeconds(stalls.RAM), briefSeconds(stalls.NVMe))
	}
	switch {
	case v.Limit == limitCompute:
		p.linef("Memory   more would save at most %s a pass", briefSeconds(max(v.Seconds-busy.Compute, 0)))
	case busy.Link+busy.Disk == 0:
		p.linef("Memory   more would buy nothing, since nothing streams")
	case len(v.Upgrades) > 0:
		rows := [][]string{{"WITH", "UPLOADED", "FROM DISK", "BEST TIME"}}
		for _, u := range v.Upgrades {
			best := "no wait"
			if u.Seconds > 0 {
				best = briefSeconds(u.Seconds)
			}
			rows = append(rows, []string{u.Flag + " " + size.FormatUp(u.Budget), size.Format(u.Uploaded), size.Format(u.Read), best})
		}
		p.table("lrrr", rows)
	}
}

func briefSeconds(seconds float64) string { return brief(time.Duration(seconds * 1e9)) }
