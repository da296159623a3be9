package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
)

type statsFlags struct {
	watch, rates, reset bool
	interval            time.Duration
	count               int
}

func statsCommand(con *console) *cobra.Command {
	flags := statsFlags{interval: time.Second}
	cmd := &cobra.Command{
		Use:   "stats",
		Short: "Show a running store's figures",
		Long: `Stats shows a running store's figures since it opened, or since the last reset.
With --watch and --json, it prints one JSON value a line.`,
		Example: "  tierctl stats --watch --rates --interval 5s",
		Args: func(cmd *cobra.Command, args []string) error {
			switch {
			case flags.count > 0 && !flags.watch:
				return usagef("--count needs --watch")
			case cmd.Flags().Changed("interval") && !flags.watch && !flags.rates:
				return usagef("--interval needs --watch or --rates")
			case flags.reset && (flags.watch || flags.rates):
				return usagef("--reset goes alone; to see each interval by itself, use --watch --rates")
			}
			return noArgs(cmd, args)
		},
	}
	cmd.Flags().BoolVar(&flags.watch, "watch", false, "print at each interval until Ctrl-C; with --json, one value a line")
	cmd.Flags().BoolVar(&flags.rates, "rates", false, "measure for one interval, and show it by the second")
	cmd.Flags().BoolVar(&flags.reset, "reset", false, "print the figures, and start them again from zero")
	define(cmd, &flags.interval, parseInterval, "interval DURATION", "for --watch and --rates (default 1s)")
	define(cmd, &flags.count, parseCount, "count N", "stop watching after N reports")
	return onStore(cmd, func(ctx context.Context, c *client, _ []string) error {
		err := flags.run(ctx, con, c)
		if flags.watch && ctx.Err() != nil {
			return nil
		}
		return err
	})
}

func (f *statsFlags) run(ctx context.Context, con *console, c *client) error {
	var now stats.Snapshot
	if err := c.Call(ctx, wire.Stats, wire.StatsParams{Reset: f.reset}, &now); err != nil {
		return err
	}
	for printed := 0; printed == 0 || f.watch && printed != f.count; printed++ {
		before := now
		if f.rates || printed > 0 {
			err := c.pause(ctx, f.interval)
			if err == nil {
				now, err = c.stats(ctx)
			}
			if err != nil {
				return err
			}
		}
		r := statsReport{window: now, rates: f.rates}
		if f.rates && now.Elapsed-before.Elapsed >= f.interval { // or else it was reset meanwhile
			r.window = now.Sub(before)
		}
		if !f.watch {
			return con.print(r)
		}
		if err := printWatched(con, r, printed); err != nil {
			return err
		}
	}
	return nil
}

// printWatched prints one line, and for people a heading now and then.
func printWatched(con *console, r statsReport, printed int) error {
	const headEvery = 22
	var p page
	if con.json {
		var indented bytes.Buffer
		if err := writeJSON(&indented, r); err != nil {
			return err
		}
		if err := json.Compact(&p.buf, indented.Bytes()); err != nil {
			return err
		}
		p.linef("")
	} else {
		const row = "%-8s %9s %9s %9s %12s %12s %8s %10s %10s  %s"
		if printed%headEvery == 0 {
			p.linef(row, "TIME", "VRAM HITS", "RAM HITS", "DISK HITS", "UPLOADED", "FROM DISK", "WAITED", "IN VRAM", "IN RAM", "DEVICE")
		}
		s := r.window
		p.linef(row, time.Now().Format(time.TimeOnly), r.number(s.VRAMHits), r.number(s.RAMHits), r.number(s.NVMeHits),
			r.bytes(s.BytesUploaded), r.bytes(s.NVMeBytes), r.time(s.VRAMStallTime+s.RAMStallTime+s.NVMeStallTime),
			size.Format(s.VRAMUsed), size.Format(s.RAMUsed), s.Device+", "+string(s.Health))
	}
	_, err := p.buf.WriteTo(con.stdout)
	return err
}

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
