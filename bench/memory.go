package bench

import (
	"context"
	"errors"
	"os"
	"runtime/debug"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/tiered"
)

// usage is memory as the driver and the kernel report it, in bytes.
type usage struct{ vram, host int64 }

func (s *suite) usage() (usage, error) {
	free, total, err := s.Device.Memory()
	if err != nil {
		return usage{}, err
	}
	process, err := sysinfo.Process()
	if settings.IsSim(s.Device.Info().Name) {
		process.Shared = 0 // that is its VRAM
	}
	return usage{total - free, process.Anon + process.Shared}, err
}

// peakDuring samples usage while do runs.
func (s *suite) peakDuring(do func() error) (peak usage, err error) {
	done := make(chan error)
	go func() { done <- do() }()
	for ticks := time.Tick(2 * time.Millisecond); ; {
		select {
		case doErr := <-done:
			return peak, errors.Join(err, doErr)
		case <-ticks:
			var now usage
			if err == nil {
				now, err = s.usage()
			}
			peak = usage{max(peak.vram, now.vram), max(peak.host, now.host)}
		}
	}
}

// memory compares what the store really takes with its budgets, and looks for growth.
func (s *suite) memory(ctx context.Context) error {
	if err := s.growth(ctx); err != nil { // it also has the driver make its own allocations
		return err
	}
	debug.FreeOSMemory()
	idle, err := s.usage()
	if err != nil {
		return err
	}
	return s.withEngine(ctx, s.info.Bytes/4, s.info.Bytes/4, func(e *engine) error {
		peak, err := s.peakDuring(func() error {
			_, _, err := e.passes(ctx, warmUpPasses, 0)
			return err
		})
		budgets := e.store.Stats()
		s.bounded("peak VRAM beyond the context, by the driver", "MiB", float64(peak.vram-idle.vram)/mebibyte, "the budget", float64(budgets.VRAMBudget)/mebibyte)
		s.bounded("peak anonymous and pinned memory beyond the idle process", "MiB", float64(peak.host-idle.host)/mebibyte, "the budget", float64(budgets.RAMBudget)/mebibyte)
		return err
	})
}

// growth streams a small model, part from RAM and part from its file, a thousand times.
func (s *suite) growth(ctx context.Context) (err error) {
	dir, err := os.MkdirTemp("", "tierstore-bench-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := (synth.Llama{Layers: 6, Hidden: 256, Intermediate: 1024, Heads: 4, KVHeads: 4, Vocabulary: 1024}).Write(dir); err != nil {
		return err
	}
	small := &suite{Options: Options{Device: s.Device, Path: dir}, stream: s.stream}
	if small.info, err = tiered.Inspect(ctx, dir); err != nil {
		return err
	}
	return small.withEngine(ctx, small.info.Bytes/2, small.info.Bytes/2, func(e *engine) error {
		var seen [2]usage
		for i, passes := range []int{300, 1000} { // the first ones fill the policy's history
			if _, _, err := e.passes(ctx, passes, 0); err != nil {
				return err
			}
			debug.FreeOSMemory()
			if seen[i], err = s.usage(); err != nil {
				return err
			}
		}
		s.add(Result{Name: "VRAM growth over 1,000 passes", Unit: "MiB", Value: float64(seen[1].vram-seen[0].vram) / mebibyte})
		s.add(Result{Name: "host memory growth over 1,000 passes", Unit: "MiB", Value: float64(seen[1].host-seen[0].host) / mebibyte})
		return nil
	})
}
