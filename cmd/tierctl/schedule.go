package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/steps"
	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

func (f *storeFlags) defineSchedule(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.schedule, "schedule", false, "go through a schedule, with a step for each matrix, in place of leases")
}

// scheduled is a replica's schedule.
type scheduled struct {
	*tiered.Schedule
	resident []string
	making   pass // which counts towards the first
}

// makeSchedules gives each replica one. They come in turn, as each plans with the RAM that the last has left.
func (e *engine) makeSchedules(ctx context.Context) error {
	tensors := make([]checkpoint.Tensor, len(e.info.Tensors))
	for i, t := range e.info.Tensors {
		tensors[i] = checkpoint.Tensor{Name: t.Name, DType: t.DType, Shape: t.Shape, Bytes: t.Bytes}
	}
	opts, err := steps.Of(tensors)
	if err != nil {
		return err
	}
	for _, r := range e.replicas {
		before, start := r.view.Stats(), time.Now()
		s, err := r.consumer.Schedule(ctx, e.model, opts)
		if err != nil {
			return explainRefusal(err)
		}
		r.schedule = &scheduled{s, opts.Resident, r.movedSince(before, start)}
	}
	return nil
}

// explainRefusal says how the command line takes the remedies of a schedule that does not fit.
func explainRefusal(err error) error {
	if errors.Is(err, tiered.ErrTooLarge) {
		return fmt.Errorf("%w (leave out --schedule)", err)
	}
	return err
}

func (r *replica) movedSince(before stats.Snapshot, start time.Time) pass {
	seconds, moved := time.Since(start).Seconds(), r.view.Stats().Sub(before)
	return pass{seconds, int64(moved.BytesUploaded), int64(moved.NVMeBytes)}
}

// schedulePass is pass through the schedule. The engine's compute is spread over the steps by their sizes.
func (r *replica) schedulePass(ctx context.Context, bar progress, visit func(weights) error) (_ pass, err error) {
	e, s := r.engine, r.schedule
	defer func() { err = errors.Join(err, s.Join()) }()
	computeForByte := float64(e.compute) * float64(len(e.info.Groups)) / float64(max(e.info.Bytes, 1))
	use := func(group string) error {
		t := turn{r, group}
		var bytes int64
		for tensor := range t.Tensors() {
			bytes += tensor.Bytes
		}
		err := errors.Join(ctx.Err(), visit(t))
		if bar.add(bytes); err == nil && e.compute > 0 {
			err = r.view.Device().Compute(r.stream, time.Duration(computeForByte*float64(bytes)), 0, 0, 0)
		}
		return err
	}
	before, start := r.view.Stats(), time.Now()
	for _, group := range s.resident {
		if err := use(group); err != nil {
			return pass{}, err
		}
	}
	for i, group := range s.Order() {
		if err := s.Step(r.stream, i); err != nil {
			return pass{}, err
		}
		if err := use(group); err != nil {
			return pass{}, err
		}
	}
	if err = s.Join(); err == nil {
		err = r.consumer.Sync(ctx)
	}
	p := total([]pass{s.making, r.movedSince(before, start)})
	s.making = pass{}
	return p, err
}

// timeLink puts down to the link, for the steady passes of a schedule, the time that their bytes
// would take at the speed at which it was filled. Its own copies are not timed.
func timeLink(steady, all stats.Snapshot, most time.Duration) stats.Snapshot {
	if gbps := all.UploadGBps(); gbps > 0 {
		steady.UploadTime = min(time.Duration(float64(steady.ScheduleUploads)/gbps), most)
		steady.ScheduleUploads, steady.UploadsUnmeasured = 0, 0
	}
	return steady
}

// renderSchedule shows one device's, if there is one.
func renderSchedule(p *page, h *tiered.HoldingStatus) {
	if h != nil {
		p.linef("Schedule %s", describeWeights(*h))
	}
}

func describeWeights(h tiered.HoldingStatus) string {
	return fmt.Sprintf("%s kept raw, %s kept packed, %s left in RAM", size.Format(h.RawBytes), size.Format(h.PackedBytes), size.Format(h.StreamedBytes))
}
