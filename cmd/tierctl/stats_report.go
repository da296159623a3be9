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
	window  stats.Snapshot
	rates   bool
	devices []statsReport // each of several
}

// since returns the rates from an earlier report, which was asked for at least waited before.
func (r statsReport) since(before statsReport, waited time.Duration) statsReport {
	rates := statsReport{window: r.window, rates: true}
	if r.window.Elapsed-before.window.Elapsed >= waited { // or else it was reset meanwhile
		rates.window = r.window.Sub(before.window)
	}
	for i, d := range r.devices {
		rates.devices = append(rates.devices, d.since(before.devices[i], waited))
	}
	return rates
}

// MarshalJSON gives the bare snapshot, and for rates adds per_sec, with each of its counts.
// Several devices each have the same under devices.
func (r statsReport) MarshalJSON() ([]byte, error) {
	snapshot, err := json.Marshal(r.window)
	add := func(name string, value any) {
		if err == nil {
			var text []byte
			text, err = json.Marshal(value)
			snapshot = fmt.Appendf(snapshot[:len(snapshot)-1], `,%q:%s}`, name, text)
		}
	}
	if r.rates {
		add("per_sec", r.countsPerSecond())
	}
	if len(r.devices) > 0 {
		add("devices", r.devices)
	}
	return snapshot, err
}

func (r statsReport) countsPerSecond() map[string]float64 {
	rates := map[string]float64{}
	for field, value := range reflect.ValueOf(r.window).Fields() {
		if value.Kind() == reflect.Uint64 {
			rates[field.Tag.Get("json")] = r.perSecond(float64(value.Uint()))
		}
	}
	return rates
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
	r.renderDevices(p)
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
	r.renderSchedules(p)
}

func (r statsReport) renderSchedules(p *page) {
	s := r.window
	if s.ScheduledBytes > 0 || s.SchedulePasses+s.ScheduleUploads > 0 {
		p.linef("Schedules %s held, %s passes, %s uploaded", size.Format(s.ScheduledBytes), r.number(s.SchedulePasses), r.bytes(s.ScheduleUploads))
	}
	if s.GraphLaunches+s.GraphsOutOfTurn > 0 {
		p.linef("Graphs    %s replayed, with %s copies; %s out of turn", r.number(s.GraphLaunches), r.number(s.GraphChunks), r.number(s.GraphsOutOfTurn))
	}
}

func (r statsReport) renderDevices(p *page) {
	if len(r.devices) == 0 {
		return
	}
	rows := [][]string{{"DEVICE", "ACQUIRES", "WAITED", "UPLOADED", "USED", "BUDGET", "LEASED", "PINNED", "HEALTH"}}
	for _, d := range r.devices {
		s := d.window
		rows = append(rows, []string{
			s.Device, d.number(s.TotalAccesses()), d.time(s.VRAMStallTime + s.RAMStallTime + s.NVMeStallTime), d.bytes(s.BytesUploaded),
			size.Format(s.VRAMUsed), size.Format(s.VRAMBudget), size.Format(s.VRAMLeased), size.Format(s.VRAMPinned), string(s.Health),
		})
	}
	p.table("lrrrrrrrl", rows)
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
