package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

type consumer struct {
	owned
	*tiered.Consumer
	stream vram.StreamID
}

func (*consumer) kind() string  { return "consumer" }
func (c *consumer) free() error { return c.Close() }

// streamID maps CUDA's two special streams to the legacy default one. The per-thread
// stream would mean another on each of our threads, and the legacy one is ordered with them all.
func streamID(stream C.uintptr_t) vram.StreamID {
	const legacy, perThread = 1, 2
	if stream == legacy || stream == perThread {
		return 0
	}
	return vram.StreamID(stream)
}

//export goConsumerOpen
func goConsumerOpen(h handle, stream C.uintptr_t, out *handle) C.tierstore_status {
	return with(h, func(s *store) error {
		if err := required("consumer", out); err != nil {
			return err
		}
		id := streamID(stream)
		*out = handles.add(&consumer{owned: owned{s}, Consumer: s.Consumer(id), stream: id})
		return nil
	})
}

//export goConsumerClose
func goConsumerClose(h handle) C.tierstore_status { return end[*consumer](h) }

//export goSync
func goSync(h handle, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(c *consumer) error { return run(wait, c.Sync) })
}

//export goPrefetch
func goPrefetch(h, modelHandle handle, groups *C.const_string, count C.size_t) C.tierstore_status {
	return with(h, func(c *consumer) error {
		m, modelErr := lookUp[*model](modelHandle)
		names, namesErr := groupNames(groups, count)
		if err := cmp.Or(modelErr, namesErr); err != nil {
			return err
		}
		return c.Prefetch(context.Background(), m.Model, names...)
	})
}

//export goCopy
func goCopy(h, modelHandle handle, first *C.const_target, count C.size_t, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(c *consumer) error {
		m, modelErr := lookUp[*model](modelHandle)
		given, targetsErr := array("targets", first, count)
		if err := cmp.Or(modelErr, targetsErr); err != nil {
			return err
		}
		targets := make([]tiered.Target, len(given))
		for i, t := range given {
			b, err := newBuffer(&t.buffer)
			if err := cmp.Or(required("a target's tensor", t.tensor), err); err != nil {
				return err
			}
			targets[i] = tiered.Target{Part: tiered.Part{Tensor: C.GoString(t.tensor)}, Host: b.host, Device: b.device, Size: b.bytes}
			if t.sliced != 0 {
				targets[i].Slice = &tiered.Slice{Dim: int(t.dim), Start: int64(t.start), Stop: int64(t.stop)}
			}
		}
		return run(wait, func(ctx context.Context) error { return c.Copy(ctx, m.Model, targets...) })
	})
}
