package main

import (
	"encoding/json"
	"fmt"
	"reflect"
	"time"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
)

// statsReport is a window's figures, as totals or by the second.
type statsReport struct {
	window stats.Snapshot
	rates  bool
}

// MarshalJSON gives the bare snapshot, and for rates adds per_sec, with each of its counts.
func (r statsReport) MarshalJSON() ([]byte, error) {
	snapshot, err := json.Marshal(r.window)
	if err != nil || !r.rates {
		return snapshot, err
	}
	rates := map[string]float64{}
	for field, value := range reflect.ValueOf(r.window).Fields() {
		if value.Kind() == reflect.Uint64 {
			rates[field.Tag.Get("json")] = r.perSecond(float64(value.Uint()))
		}
	}
	perSec, err := json.Marshal(rates)
	return fmt.Appendf(snapshot[:len(snapshot)-1], `,"per_sec":%s}`, perSec), err
}

func (r statsReport) perSecond(n float64) float64 { return n / max(r.window.Elapsed, 1).Seconds() }

func (r statsReport) number(n uint64) string {
	if r.rates {
		return fmt.Sprintf("%.1f/s", r.perSecond(float64(n)))
	}
	return fmt.Sprint(n)
}

func (r statsReport) bytes(n uint64) string {
	if r.rates {
		return size.Format(int64(r.perSecond(float64(n)))) + "/s"
	}
	return size.Format(int64(n))
}

func (r statsReport) time(d time.Duration) string {
	if r.rates {
		return fmt.Sprintf("%.1f%%", 100*r.perSecond(d.Seconds()))
	}
	return brief(d)
}

func (r statsReport) render(p *page) {
	s := r.window
	p.linef("Device    %s", deviceState(s))
	p.linef("Window    %s", brief(s.Elapsed))
	rows := [][]string{{"TIER", "HITS", "WAITED", "EVICTED", "USED", "BUDGET", "LEASED", "PINNED"}}
	if s.Device != "none" {
		rows = append(rows, []string{
			"VRAM", r.number(s.VRAMHits), r.time(s.VRAMStallTime), r.bytes(s.VRAMBytesEvicted),
			size.Format(s.VRAMUsed), size.Format(s.VRAMBudget), size.Format(s.VRAMLeased), size.Format(s.VRAMPinned),
		})
	}
	p.table("lrrrrrrr", append(rows, []string{
		"RAM", r.number(s.RAMHits), r.time(s.RAMStallTime), r.bytes(s.RAMBytesEvicted),
		size.Format(s.RAMUsed), size.Format(s.RAMBudget), size.Format(s.RAMLeased), size.Format(s.RAMPinned),
	}, []string{"disk", r.number(s.NVMeHits), r.time(s.NVMeStallTime)}))
	p.linef("")
	if s.Device != "none" {
		p.linef("Uploaded  %s%s", r.bytes(s.BytesUploaded), whileBusy(s.UploadGBps()))
	}
	p.linef("Read      %s%s", r.bytes(s.NVMeBytes), whileBusy(s.NVMeGBps()))
	p.linef("Prefetch  %s asked for, %s in time, %s late, %s wasted",
		r.number(s.PrefetchRequests), r.number(s.PrefetchHits), r.number(s.PrefetchLate), r.bytes(s.PrefetchWastedBytes))
	if s.PrefetchRequests > 0 {
		p.linef("          %.1f%% used, %.1f%% in time", 100*s.PrefetchUseRate(), 100*s.PrefetchEffectiveness())
	}
}

func whileBusy(gbps float64) string {
	if gbps == 0 {
		return ""
	}
	return ", at " + speed(gbps) + " while busy"
}

func deviceState(s stats.Snapshot) string {
	if s.HealthCause != "" {
		return fmt.Sprintf("%s, %s: %s", s.Device, s.Health, s.HealthCause)
	}
	return fmt.Sprintf("%s, %s", s.Device, s.Health)
}
