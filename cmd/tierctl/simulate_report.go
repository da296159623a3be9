package main

import (
	"cmp"
	"fmt"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/replay"
	"github.com/tierstore/tierstore/internal/size"
)

type simulateReport struct {
	Groups        int            `json:"groups"`
	Bytes         int64          `json:"bytes"`
	Acquires      int            `json:"acquires"`
	MinVRAM       int64          `json:"min_vram_bytes"`
	*replay.Point                // at --vram
	BeladyIsBound bool           `json:"belady_is_bound"`
	BeladyNote    string         `json:"belady_note"`
	Curve         []replay.Point `json:"curve,omitempty"`
	SVG           string         `json:"svg,omitempty"`

	name string
}

func newSimulateReport(name string, t *replay.Trace) *simulateReport {
	r := &simulateReport{name: name, Groups: t.Groups(), Bytes: t.Bytes, Acquires: t.Acquires, MinVRAM: t.LeastBudget()}
	if caveat := t.BeladyCaveat(); caveat != "" {
		r.BeladyNote = "Belady is a reference and no bound here: " + caveat + "."
	} else {
		r.BeladyIsBound, r.BeladyNote = true, "Belady knows the future; no policy can upload less."
	}
	return r
}

func (r *simulateReport) render(p *page) {
	p.linef("Trace    %s, %s of %s in %s", r.name, count(r.Acquires, "acquire"), size.Format(r.Bytes), count(r.Groups, "group"))
	if r.Point != nil {
		p.linef("VRAM     %s; the least that works is %s", size.Format(r.Budget), size.FormatUp(r.MinVRAM))
	}
	if r.SVG != "" {
		p.linef("Picture  %s", r.SVG)
	}
	if r.Point != nil {
		renderPolicies(p, r.Policies)
	}
	if r.Curve != nil {
		renderCurve(p, r.Curve)
	}
	p.linef("")
	if why := r.fallback(); why != "" {
		p.linef("A dash means leases and no expert table: %s.", why)
	}
	p.linef("%s", r.BeladyNote)
}

// fallback returns why some budget gets no expert table. It is the same reason for all.
func (r *simulateReport) fallback() (why string) {
	if r.Point != nil {
		why = r.Policies.Device.Fallback
	}
	if r.Curve != nil {
		why = cmp.Or(why, r.Curve[0].Policies.Device.Fallback)
	}
	return why
}

func renderPolicies(p *page, all replay.Policies) {
	row := func(name string, r replay.Result) []string {
		return []string{
			name, size.Format(r.UploadedBytes), fmt.Sprintf("%.1f%%", 100*r.HitRate),
			fmt.Sprintf("%.1f%%", 100*r.ResidentRate), size.Format(r.WastedBytes),
		}
	}
	device := row("device", all.Device.Result)
	if all.Device.Fallback != "" {
		device = []string{"device", "-", "-", "-", "-"}
	}
	p.table("lrrrr", [][]string{
		{"POLICY", "UPLOADED", "HITS", "WITHOUT PREFETCHED", "WASTED"},
		row("default", all.Default), row("lru", all.LRU), row("lfu", all.LFU), row("belady", all.Belady), device,
	})
}

func renderCurve(p *page, curve []replay.Point) {
	rows := [][]string{{"VRAM", "DEFAULT UPLOADS", "LRU", "LFU", "BELADY", "DEVICE"}}
	for _, point := range curve {
		row, all := []string{size.Format(point.Budget)}, point.Policies
		for _, r := range []replay.Result{all.Default, all.LRU, all.LFU, all.Belady} {
			row = append(row, size.Format(r.UploadedBytes))
		}
		device := "-"
		if all.Device.Fallback == "" {
			device = size.Format(all.Device.UploadedBytes)
		}
		rows = append(rows, append(row, device))
	}
	p.table("rrrrrr", rows)
}
