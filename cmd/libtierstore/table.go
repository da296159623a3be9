package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

type expertTable struct {
	owned
	*tiered.ExpertTable
}

func (*expertTable) kind() string  { return "table" }
func (t *expertTable) free() error { return t.Close() }

type tableOptions struct {
	Layers []tiered.TableLayer `json:"layers"`
	Groups definitions         `json:"groups"`
	VRAM   amount              `json:"vram"`
	Slots  int                 `json:"slots"`
	Yield  bool                `json:"yield"`
}

//export goTableOpen
func goTableOpen(h, modelHandle handle, options *C.const_char, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(c *consumer) error {
		var o tableOptions
		m, modelErr := lookUp[*model](modelHandle)
		if err := cmp.Or(modelErr, required("table", out), decode("options", options, &o)); err != nil {
			return err
		}
		limit, err := (&budgets{VRAM: o.VRAM}).vram(c.store.Device())
		if err != nil {
			return err
		}
		opts := tiered.TableOptions{Layers: o.Layers, Groups: o.Groups.tiered(), VRAM: limit, Slots: o.Slots, Yield: o.Yield}
		c.store.dropped.retry()
		return run(wait, func(ctx context.Context) error {
			t, err := c.ExpertTable(ctx, m.Model, opts)
			if err == nil {
				*out = handles.add(&expertTable{c.owned, t})
			}
			return err
		})
	})
}

//export goTableInfo
func goTableInfo(h handle, out **C.char) C.tierstore_status {
	return with(h, func(t *expertTable) error {
		var layers []map[string]any
		for _, l := range t.Layers() {
			var stacks []located
			for _, stack := range l.Stacks {
				stacks = append(stacks, located{stack.TensorInfo, stack.Group, stack.Ptr})
			}
			layers = append(layers, map[string]any{"experts": l.Experts, "slots": l.Slots, "map": l.Map, "stacks": stacks})
		}
		return reply(out, map[string]any{"layers": layers, "status": t.Status()})
	})
}

//export goWaves
func goWaves(h handle, layer C.int32_t, choices C.int64_t, out *C.int32_t) C.tierstore_status {
	return with(h, func(t *expertTable) error {
		if err := required("waves", out); err != nil {
			return err
		}
		waves := t.Waves(int(layer), int(choices))
		if waves == 0 {
			return badArgument("the table has no layer %d", layer)
		}
		*out = C.int32_t(waves)
		return nil
	})
}

//export goFetch
func goFetch(h handle, stream C.uintptr_t, layer, wave C.int32_t, c *C.const_choices) C.tierstore_status {
	return with(h, func(t *expertTable) error {
		if err := required("choices", c); err != nil {
			return err
		}
		choices := tiered.Choices{Experts: vram.Ptr(c.experts), Slots: vram.Ptr(c.slots), Count: int(c.count), Wide: c.wide != 0}
		return t.Fetch(streamID(stream), int(layer), int(wave), choices)
	})
}

//export goTableClose
func goTableClose(h handle) C.tierstore_status { return end[*expertTable](h) }
