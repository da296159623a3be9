package bench

import (
	"context"
	"fmt"
	"runtime"
	"time"
)

// fromRAM streams with no compute, so every pass evicts, remaps and copies.
func (s *suite) fromRAM(ctx context.Context) error { return s.streamQuarter(ctx, "RAM tier to VRAM") }

func (s *suite) streamQuarter(ctx context.Context, name string) error {
	return s.withEngine(ctx, s.info.Bytes/4, s.roomy(), func(e *engine) error {
		if _, _, err := e.passes(ctx, warmUpPasses, 0); err != nil {
			return err
		}
		return s.compare(Result{Name: name, Unit: "GB/s", Against: onePinnedCopy}, e.quietLink,
			func() (float64, error) {
				seconds, uploaded, err := e.steady(ctx, 0)
				return uploaded / gigabyte / seconds, err
			})
	})
}

// overlap runs the model at half its size in VRAM, with compute that takes a multiple of the link's time.
func (s *suite) overlap(ctx context.Context) error {
	return s.withEngine(ctx, s.info.Bytes/2, s.roomy(), func(e *engine) error {
		if _, _, err := e.passes(ctx, warmUpPasses, 0); err != nil {
			return err
		}
		_, uploaded, err := e.passes(ctx, 1, 0)
		if err != nil {
			return err
		}
		s.bounded("uploaded in a pass, half in VRAM", "GB", uploaded/gigabyte,
			"the model less the budget", float64(s.info.Bytes-s.info.Bytes/2)/gigabyte)
		for _, multiple := range []float64{0.25, 1, 2} {
			if err := e.overlapAt(ctx, multiple, uploaded); err != nil {
				return err
			}
		}
		return nil
	})
}

func (e *engine) overlapAt(ctx context.Context, multiple, uploaded float64) error {
	var compute time.Duration
	var effectiveness []float64
	name := fmt.Sprintf("compute %g times the link's time", multiple)
	err := e.compare(Result{Name: name, Unit: "passes/s", Against: "the slower of link and compute"},
		func() (float64, error) {
			speed, err := e.quietLink()
			linkTime := uploaded / gigabyte / speed
			compute = time.Duration(multiple * linkTime / float64(len(e.info.Groups)) * float64(time.Second))
			return 1 / (max(multiple, 1) * linkTime), err
		},
		func() (float64, error) {
			before := e.store.Stats()
			seconds, _, err := e.steady(ctx, compute)
			effectiveness = append(effectiveness, e.store.Stats().Sub(before).PrefetchEffectiveness())
			return 1 / seconds, err
		})
	if err == nil {
		e.add(Result{Name: name + ": prefetch effectiveness", Value: median(effectiveness)})
	}
	return err
}

// acquire times a lease of a resident group.
func (s *suite) acquire(ctx context.Context) error {
	return s.withEngine(ctx, s.roomy(), s.roomy(), func(e *engine) error {
		if _, _, err := e.passes(ctx, warmUpPasses, 0); err != nil {
			return err
		}
		const leases = 20000
		var times, allocations []float64
		for range s.Rounds {
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			began := time.Now()
			for i := range leases {
				lease, err := e.consumer.Acquire(ctx, e.model, s.info.Groups[i%len(s.info.Groups)].Name)
				if err != nil {
					return err
				}
				if err := lease.Release(); err != nil {
					return err
				}
			}
			times = append(times, float64(time.Since(began).Nanoseconds())/1e3/leases)
			runtime.ReadMemStats(&after)
			allocations = append(allocations, float64(after.Mallocs-before.Mallocs)/leases)
		}
		s.add(Result{Name: "acquire and release, resident", Unit: "us", Value: median(times)})
		s.add(Result{Name: "acquire and release, resident", Unit: "allocations", Value: median(allocations)})
		return nil
	})
}
