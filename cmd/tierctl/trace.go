package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/trace"
)

// traceFlush is how long the store may take to write out the end of a trace.
const traceFlush = 30 * time.Second

func traceCommand(con *console) *cobra.Command {
	var duration time.Duration
	cmd := &cobra.Command{
		Use:     "trace FILE",
		Short:   "Record a running store's acquires, for simulate",
		Long:    "Trace records a running store's acquires, for simulate. Of several devices, it covers the first.",
		Example: "  tierctl trace busy.jsonl --duration 1m",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 || args[0] == "-" {
				return errors.New("trace takes one FILE, to record in")
			}
			return nil
		},
	}
	define(cmd, &duration, parseInterval, "duration DURATION", "how long to record, such as 30s (default until Ctrl-C)")
	return onStore(cmd, func(ctx context.Context, c *client, args []string) error {
		file, err := c.startTrace(ctx, args[0])
		if err != nil {
			return err
		}
		defer file.Close()
		start := time.Now()
		if devices, err := c.devices(ctx); err == nil {
			con.noteTraced(devices)
		}
		if duration == 0 {
			con.notef("recording in %s; Ctrl-C ends it", args[0])
		}
		if err := c.pause(ctx, cmp.Or(duration, math.MaxInt64)); err != nil && ctx.Err() == nil {
			con.warn(fmt.Sprintf("the trace ends here: %v", err))
		} else if err := c.stopTrace(ctx); err != nil {
			con.warn(fmt.Sprintf("%s may lack its end", args[0]))
			return err
		}
		info, err := file.Stat()
		if err != nil {
			return err
		}
		return con.print(tracedReport{args[0], info.Size(), time.Since(start).Seconds()})
	})
}

func (c *console) noteTraced(devices []string) {
	if len(devices) > 1 {
		c.warn("the trace covers " + devices[0] + " alone, the first of the store's devices")
	}
}

// startTrace replaces an earlier trace and nothing else, and that only once the store has agreed to record.
func (c *client) startTrace(ctx context.Context, path string) (*os.File, error) {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	if err := trace.Output.Check(path); err != nil {
		return nil, err
	}
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() { // the rename would replace it
		return nil, trace.Output.Foreign(path)
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".trace-")
	if err != nil {
		return nil, fmt.Errorf("creating %s: %w", path, errors.Unwrap(err))
	}
	if err = c.Call(ctx, wire.StartTrace, nil, nil, file); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close(), os.Remove(file.Name()))
	}
	return file, nil
}

// stopTrace outlasts the Ctrl-C that asks for it.
func (c *client) stopTrace(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), traceFlush)
	defer cancel()
	return c.Call(ctx, wire.StopTrace, nil, nil)
}

type tracedReport struct {
	File    string  `json:"file"`
	Bytes   int64   `json:"bytes"`
	Seconds float64 `json:"seconds"`
}

func (r tracedReport) render(p *page) {
	p.linef("Recorded %s in %s, %s. Replay it with 'tierctl simulate'.", briefSeconds(r.Seconds), r.File, size.Format(r.Bytes))
}
