package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/size"
)

type planReport struct {
	setup
	Absent          bool  `json:"device_absent,omitempty"`
	ExpertsPerToken int   `json:"experts_per_token,omitempty"`
	Least           int64 `json:"min_vram_bytes"`
	Resident        int64 `json:"resident_vram_bytes"`
	QuietRAM        int64 `json:"quiet_ram_bytes"`
	forecast.Speeds
	Limit     string  `json:"limit,omitempty"`
	MaxPasses float64 `json:"max_passes_per_sec,omitempty"`
	*forecast.Forecast
	Devices    []devicePlan       `json:"devices,omitempty"`
	Components []plannedComponent `json:"components,omitempty"`

	tightest *forecast.Forecast // of the device with the least VRAM
	mixture  bool
}

// devicePlan is one of several devices' part of a plan.
type devicePlan struct {
	deviceSetup
	Uploaded  int64              `json:"uploaded_bytes_per_pass"`
	Placement forecast.Placement `json:"placement"`
}

// findLimit bounds the passes a second by the speeds that are known.
func (r *planReport) findLimit() {
	switch link, disk := r.Seconds(r.Speeds); {
	case disk > link:
		r.Limit, r.MaxPasses = limitDisk, 1/disk
	case link > 0:
		r.Limit, r.MaxPasses = limitLink, 1/link
	}
}

func (r *planReport) render(p *page) {
	r.setup.render(p)
	renderSchedule(p, r.Schedule)
	if len(r.Components) > 0 {
		p.linef("Pass     each component in turn; ALONE is a pass of one that repeats, as a denoiser does")
	}
	switch {
	case r.ExpertsPerToken > 0:
		p.linef("Pass     one token with %s a layer, under uniform routing; skewed routing moves less", count(r.ExpertsPerToken, "expert"))
	case r.mixture:
		p.linef("Pass     every group, as in run; for one token, give --experts-per-token")
	}
	r.renderComponents(p)
	r.renderPlacement(p)
	r.renderDevices(p)
	p.linef("")
	switch {
	case r.Device == "none":
		p.linef("Moves    %s from disk a pass", size.Format(r.Read))
	case len(r.Devices) > 0:
		p.linef("Moves    %s over the links a pass, and at least %s from disk", size.Format(r.Uploaded), size.Format(r.Read))
	default:
		p.linef("Moves    %s over the link a pass, %s of it from disk", size.Format(r.Uploaded), size.Format(r.Read))
	}
	r.renderSpeed(p)
	r.renderBudgets(p)
}

func (r *planReport) renderPlacement(p *page) {
	heading := "GROUPS"
	if len(r.Devices) > 0 {
		heading += " ON " + r.smallest().Device
	}
	rows := [][]string{{heading, "SIZE", "IN VRAM", "IN RAM", "ON DISK"}}
	row := func(name string, in forecast.Placement) {
		rows = append(rows, []string{name, size.Format(in.VRAM + in.RAM + in.Disk), size.Format(in.VRAM), size.Format(in.RAM), size.Format(in.Disk)})
	}
	for _, f := range families(r.tightest.Groups) {
		row(f.name(), f.Placement)
	}
	row("all", r.tightest.Placement)
	if r.Device == "none" {
		for i := range rows {
			rows[i] = slices.Delete(rows[i], 2, 3)
		}
	}
	p.table("lrrrr", rows)
}

// renderDevices gives RAM and the disk in the last row alone, since the devices share them.
func (r *planReport) renderDevices(p *page) {
	if len(r.Devices) == 0 {
		return
	}
	rows := [][]string{{"DEVICE", "BUDGET", "UPLOADS", "IN VRAM", "IN RAM", "ON DISK"}}
	for _, d := range r.Devices {
		rows = append(rows, []string{d.Device, size.Format(d.VRAM), size.Format(d.Uploaded), size.Format(d.Placement.VRAM)})
	}
	in := r.Placement
	p.table("lrrrrr", append(rows, []string{"all", size.Format(r.VRAM), size.Format(r.Uploaded), size.Format(in.VRAM), size.Format(in.RAM), size.Format(in.Disk)}))
}

func (r *planReport) renderSpeed(p *page) {
	var unknown []string
	if r.Uploaded > 0 && r.Link == 0 {
		unknown = append(unknown, "--link RATE")
	}
	if r.Read > 0 && r.Disk == 0 {
		unknown = append(unknown, "--disk RATE")
	}
	remedy := "give " + strings.Join(unknown, " and ") + ", or --measure"
	switch {
	case r.Limit != "":
		rate := map[string]float64{limitLink: r.Link, limitDisk: r.Disk}[r.Limit]
		p.linef("Speed    at most %s passes a second, set by the %s at %s GB/s", digits(r.MaxPasses), r.Limit, digits(rate/1e9))
		if len(unknown) > 0 {
			p.linef("         it may be less: %s", remedy)
		}
	case len(unknown) > 0:
		p.linef("Speed    for the most passes a second, %s", remedy)
	default:
		p.linef("Speed    set by compute alone, since nothing streams")
	}
}

func (r *planReport) renderBudgets(p *page) {
	tier, flag, _ := r.top()
	p.linef("%-8s %s %s is the least that works; at %s nothing streams", tier, flag, size.FormatUp(r.Least), size.FormatUp(r.Resident))
	if r.Schedule != nil && r.QuietRAM > 0 {
		p.linef("RAM      --ram %s is enough, with this VRAM", size.FormatUp(r.QuietRAM))
	} else if r.Device != "none" && r.QuietRAM > 0 {
		p.linef("RAM      at --ram %s the disk falls silent, with this VRAM", size.FormatUp(r.QuietRAM))
	}
}

// digits returns x to three digits, with no exponent.
func digits(x float64) string {
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", x), 64) // it reads all that Sprintf writes
	return humanize.Commaf(rounded)
}

// family is the groups whose names differ only in their numbers.
type family struct {
	first, last []string // the names, cut at the dots
	forecast.Placement
}

func families(groups []forecast.Group) (all []*family) {
	byPattern := make(map[string]*family)
	for _, g := range groups {
		words := strings.Split(g.Name, ".")
		pattern := slices.Clone(words)
		for i, word := range words {
			if stem, number := cutNumber(word); stem == "" && number >= 0 {
				pattern[i] = "0"
			}
		}
		key := strings.Join(pattern, ".")
		if byPattern[key] == nil {
			byPattern[key] = &family{first: words}
			all = append(all, byPattern[key])
		}
		f := byPattern[key]
		f.last, f.Placement = words, f.Plus(g.Placement)
	}
	return all
}

// name returns such as "layers.0-31.experts.0-7".
func (f *family) name() string {
	words := slices.Clone(f.first)
	for i, last := range f.last {
		if last != words[i] {
			words[i] += "-" + last
		}
	}
	return strings.Join(words, ".")
}

// top returns the tier that leases point into, with its flag and its least budget on any device.
func (s setup) top() (tier, flag string, budget int64) {
	if s.Device == "none" {
		return "RAM", "--ram", s.RAM
	}
	return "VRAM", "--vram", s.smallest().VRAM
}

// checkLeast refuses budgets under which a pass would fail halfway.
func (s setup) checkLeast(least int64) error {
	tier, flag, budget := s.top()
	if least <= budget {
		return nil
	}
	return fmt.Errorf("the largest group of %s can never fit the %s budget of %s on %s: the least budget that works is %d bytes; use %s %s",
		s.Model, tier, size.Format(budget), s.smallest().Device, least, flag, size.FormatUp(least))
}
