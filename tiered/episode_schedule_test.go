package tiered_test

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// schedule makes one, runs it whole and in part, and closes it. Only the simulator
// captures: on a GPU, the end of another consumer's schedule would break the capture.
func (a *actor) schedule(ctx context.Context, m *loaded) error {
	if a.connected {
		return nil
	}
	if err := errors.Join(a.release(0), a.checkKernels()); err != nil {
		return err
	}
	opts := tiered.ScheduleOptions{Yield: a.IntN(2) == 0, VRAM: a.granule * (2 + a.Int64N(12))}
	for _, i := range a.Perm(len(m.groups))[:min(len(m.groups), 2+a.IntN(kernelSlots-1))] {
		opts.Order = append(opts.Order, m.groups[i].Name)
	}
	if !opts.Yield {
		a.firmBegun.Add(1)
		defer a.firmEnded.Add(1)
	}
	kinds := []error{tiered.ErrTooLarge, tiered.ErrBusy}
	s, err := a.consumer.Schedule(ctx, m.Model, opts)
	if err != nil {
		return a.allow(ctx, m, err, kinds...)
	}
	if opts.Yield {
		kinds = append(kinds, tiered.ErrClosed)
	}
	for n := 1 + a.IntN(4); n > 0 && err == nil; n-- {
		if err = a.runSchedule(s, m, !opts.Yield && a.device == "sim" && a.IntN(2) == 0); err == nil && !opts.Yield && a.IntN(4) == 0 {
			err = cmp.Or(s.Sleep(ctx, []stats.Tier{stats.RAM, stats.NVMe}[a.IntN(2)]), s.Wake(ctx))
		}
	}
	err = a.allow(ctx, m, err, kinds...)
	for closeErr := s.Close(); closeErr != nil && err == nil; closeErr = s.Close() {
		err = a.allow(ctx, m, closeErr)
	}
	return errors.Join(err, a.checkKernels())
}

// runSchedule takes a pass, or the start of one.
func (a *actor) runSchedule(s *tiered.Schedule, m *loaded, captured bool) (err error) {
	if err := a.checkKernels(); err != nil {
		return err
	}
	order, graphs := s.Order(), a.dev.Graphs()
	if a.IntN(4) == 0 {
		order = order[:1+a.IntN(len(order))]
	}
	if !captured {
		return errors.Join(a.takeSteps(s, m, order, 0), s.Join())
	}
	for from := 0; from < len(order) && err == nil; {
		to := from + 1 + a.IntN(len(order)-from)
		var g vram.Graph
		if g, err = a.capture(func() error { return errors.Join(a.takeSteps(s, m, order[:to], from), s.Join()) }); err == nil {
			err = errors.Join(graphs.Replay(g, a.stream), graphs.Destroy(g))
		}
		from = to
	}
	if err != nil {
		a.kernels = a.kernels[:0] // some never ran
	}
	return err
}

func (a *actor) capture(queue func() error) (vram.Graph, error) {
	graphs := a.dev.Graphs()
	if err := graphs.Begin(a.stream); err != nil {
		return 0, err
	}
	err := queue()
	g, endErr := graphs.End(a.stream)
	if err != nil && endErr == nil {
		endErr = graphs.Destroy(g)
	}
	return g, cmp.Or(err, endErr)
}

func (a *actor) takeSteps(s *tiered.Schedule, m *loaded, order []string, from int) error {
	for i := from; i < len(order); i++ {
		if err := s.Step(a.stream, i); err != nil {
			return err
		}
		tensor, want, err := a.pickTensor(m, slices.Collect(s.Tensors(order[i])))
		if err == nil {
			err = a.launch(tensor, want, "a schedule")
		}
		if err != nil {
			return err
		}
	}
	return nil
}
