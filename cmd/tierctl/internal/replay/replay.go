package replay

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/trace"
)

// Result is what one policy did.
type Result struct {
	// HitRate is the share of acquired groups that were resident or had been prefetched.
	HitRate float64 `json:"hit_rate"`
	// ResidentRate is HitRate with the prefetched groups counted as misses.
	ResidentRate float64 `json:"resident_rate"`
	// UploadedBytes counts misses, prefetches, pins and wakes.
	UploadedBytes   int64 `json:"uploaded_bytes"`
	PrefetchedBytes int64 `json:"prefetched_bytes"`
	// WastedBytes were prefetched, and evicted before any use.
	WastedBytes int64 `json:"wasted_bytes"`
}

// DeviceResult is what expert tables did, beside dense groups that stay.
type DeviceResult struct {
	Result
	// Fallback says why there can be no table. Leases serve then, so the result is the default policy's.
	Fallback string `json:"fallback,omitempty"`
}

// Policies holds each policy's result at one budget.
type Policies struct {
	Default Result       `json:"default"`
	LRU     Result       `json:"lru"`
	LFU     Result       `json:"lfu"`
	Belady  Result       `json:"belady"`
	Device  DeviceResult `json:"device"`
}

// Point is a budget and its results.
type Point struct {
	Budget   int64    `json:"vram_bytes"`
	Policies Policies `json:"policies"`
}

// Run replays the trace through every policy at each budget.
func (t *Trace) Run(ctx context.Context, budgets ...int64) ([]Point, error) {
	for _, budget := range budgets {
		if err := t.Fits(budget); err != nil {
			return nil, err
		}
	}
	points := make([]Point, len(budgets))
	future := sync.OnceValue(t.nextUses)
	runs, ctx := errgroup.WithContext(ctx)
	runs.SetLimit(runtime.GOMAXPROCS(0))
	for i, budget := range budgets {
		start := func(dst *Result, newPolicy func(*tier) policy) {
			runs.Go(func() (err error) {
				top := newTier(t, budget)
				*dst, err = t.replay(ctx, top, newPolicy(top))
				return err
			})
		}
		points[i].Budget = budget
		results := &points[i].Policies
		start(&results.Default, newLive)
		start(&results.LRU, func(top *tier) policy { return newRival(top, leastRecent) })
		start(&results.LFU, func(top *tier) policy { return newRival(top, leastFrequent) })
		start(&results.Belady, func(top *tier) policy { return newRival(top, furthest(future())) })
		if results.Device.Fallback = t.mixture.refuses(budget); results.Device.Fallback == "" {
			start(&results.Device.Result, newDevice)
		}
	}
	if err := runs.Wait(); err != nil {
		return nil, err
	}
	for i := range points {
		if results := &points[i].Policies; results.Device.Fallback != "" {
			results.Device.Result = results.Default
		}
	}
	return points, nil
}

// policy moves groups in and out of a tier, and counts its hits there.
type policy interface {
	// apply reports whether it found room for the groups that e holds.
	apply(e event) bool
}

func (t *Trace) replay(ctx context.Context, top *tier, p policy) (Result, error) {
	for i, e := range t.events {
		if i%1024 == 0 && ctx.Err() != nil {
			return Result{}, context.Cause(ctx)
		}
		if e.kind == trace.Wake {
			e = t.fitting(e, top.budget)
		}
		if !p.apply(e) {
			return Result{}, fmt.Errorf("a policy found no room in %d bytes, although the trace fits; please report this as a bug", top.budget)
		}
		if top.overflowed {
			return Result{}, errors.New(`the uploads add up to more than 8 EiB; check the groups' "bytes"`)
		}
	}
	return top.result(), nil
}

// fitting cuts a wake down to what fits beside the leases and pins, as the store does.
func (t *Trace) fitting(wake event, budget int64) event {
	room := budget - wake.amount
	for i, g := range t.groupsOf(wake) {
		if room -= t.groups[g].bytes; room < 0 {
			wake.to = wake.from + uint32(i)
			break
		}
	}
	return wake
}
