package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"slices"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

type schedule struct {
	owned
	*tiered.Schedule
	resident []string
}

func (*schedule) kind() string  { return "schedule" }
func (s *schedule) free() error { return s.Close() }

type scheduleOptions struct {
	Order    []string       `json:"order"`
	Groups   definitions    `json:"groups"`
	Resident []string       `json:"resident"`
	Sparse   []string       `json:"sparse"`
	Rows     map[string]int `json:"rows"`
	VRAM     amount         `json:"vram"`
	Yield    bool           `json:"yield"`
}

//export goScheduleOpen
func goScheduleOpen(h, modelHandle handle, options *C.const_char, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(c *consumer) error {
		var o scheduleOptions
		m, modelErr := lookUp[*model](modelHandle)
		if err := cmp.Or(modelErr, required("schedule", out), decode("options", options, &o)); err != nil {
			return err
		}
		limit, err := (&budgets{VRAM: o.VRAM}).vram(c.store.Device())
		if err != nil {
			return err
		}
		opts := tiered.ScheduleOptions{Order: o.Order, Groups: o.Groups.tiered(), Resident: o.Resident, Sparse: o.Sparse, Rows: o.Rows, VRAM: limit, Yield: o.Yield}
		c.store.dropped.retry()
		return run(wait, func(ctx context.Context) error {
			s, err := c.Schedule(ctx, m.Model, opts)
			if err == nil {
				*out = handles.add(&schedule{c.owned, s, o.Resident})
			}
			return err
		})
	})
}

// located is a tensor whose address lasts.
type located struct {
	tiered.TensorInfo
	Group   string   `json:"group"`
	Address vram.Ptr `json:"address"`
}

//export goScheduleInfo
func goScheduleInfo(h handle, out **C.char) C.tierstore_status {
	return with(h, func(s *schedule) error {
		order, tensors := append([]string{}, s.Order()...), []located{}
		for _, group := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(order, s.resident)))) {
			for t := range s.Tensors(group) {
				tensors = append(tensors, located{t.TensorInfo, group, t.Ptr})
			}
		}
		return reply(out, map[string]any{"order": order, "tensors": tensors, "status": s.Status()})
	})
}

//export goStep
func goStep(h handle, stream C.uintptr_t, step C.int32_t) C.tierstore_status {
	return with(h, func(s *schedule) error { return s.Step(streamID(stream), int(step)) })
}

//export goJoin
func goJoin(h handle) C.tierstore_status {
	const kind = "schedule or table"
	return enter(func() error {
		o, err := handles.get(h, kind)
		if err != nil {
			return err
		}
		if pass, ok := o.(interface{ Join() error }); ok {
			return pass.Join()
		}
		return badArgument("handle %d is a %s, not a %s", h, o.kind(), kind)
	})
}

//export goScheduleClose
func goScheduleClose(h handle) C.tierstore_status { return end[*schedule](h) }
