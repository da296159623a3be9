package main

import (
	"bytes"
	"context"
	"encoding/json"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/size"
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
	now, err := c.figures(ctx)
	if err == nil && f.reset {
		err = c.Call(ctx, wire.Stats, wire.StatsParams{Reset: true}, &now.window)
	}
	if err != nil {
		return err
	}
	for printed := 0; printed == 0 || f.watch && printed != f.count; printed++ {
		before := now
		if f.rates || printed > 0 {
			err := c.pause(ctx, f.interval)
			if err == nil {
				now, err = c.figures(ctx)
			}
			if err != nil {
				return err
			}
		}
		r := now
		if f.rates {
			r = now.since(before, f.interval)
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

// figures returns the totals. It spares a store with one device the work of a whole status.
func (c *client) figures(ctx context.Context) (r statsReport, err error) {
	if r.window, err = c.stats(ctx); err != nil || !strings.Contains(r.window.Device, ",") {
		return r, err
	}
	status, err := c.status(ctx)
	r.window = status.Stats
	for _, d := range status.Devices {
		r.devices = append(r.devices, statsReport{window: d.Stats})
	}
	return r, err
}

// printWatched prints one line, and for people one more for each of several devices, and a heading now and then.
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
		line := func(r statsReport, when, read, inRAM string) {
			s := r.window
			p.linef(row, when, r.number(s.VRAMHits), r.number(s.RAMHits), r.number(s.NVMeHits),
				r.bytes(s.BytesUploaded), read, r.time(s.VRAMStallTime+s.RAMStallTime+s.NVMeStallTime),
				size.Format(s.VRAMUsed), inRAM, s.Device+", "+string(s.Health))
		}
		line(r, time.Now().Format(time.TimeOnly), r.bytes(r.window.NVMeBytes), size.Format(r.window.RAMUsed))
		for _, d := range r.devices {
			line(d, "", "-", "-") // they share the disk and RAM
		}
	}
	_, err := p.buf.WriteTo(con.stdout)
	return err
}
