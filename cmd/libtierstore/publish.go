package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"unsafe"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/tiered"
)

type draft struct {
	owned
	*tiered.Draft
}

func (*draft) kind() string  { return "draft" }
func (d *draft) free() error { return d.Close() }

func newWeight(w *C.tierstore_weight) (tiered.Weight, error) {
	shape, shapeErr := array("a weight's shape", (*int64)(unsafe.Pointer(w.shape)), w.rank)
	b, bufferErr := newBuffer(&w.buffer)
	weight := tiered.Weight{Name: C.GoString(w.name), DType: C.GoString(w.dtype), Shape: shape, Host: b.host, Device: b.device}
	if err := cmp.Or(required("a weight's name", w.name), required("a weight's dtype", w.dtype), shapeErr, bufferErr); err != nil {
		return weight, err
	}
	// Publish cannot see how large device memory is. It names any other fault itself.
	sized := []checkpoint.Tensor{{Name: weight.Name, DType: weight.DType, Shape: shape}}
	if _, _, err := checkpoint.Compose(sized); err == nil && sized[0].Bytes != b.bytes {
		return weight, badArgument("%q is %s%v, which takes %d bytes, but its buffer has %d", weight.Name, weight.DType, shape, sized[0].Bytes, b.bytes)
	}
	return weight, nil
}

//export goPublish
func goPublish(h handle, key *C.const_char, first *C.const_weight, count C.size_t, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(c *consumer) error {
		given, err := array("weights", first, count)
		if err := cmp.Or(required("key", key), err); err != nil {
			return err
		}
		weights := make([]tiered.Weight, len(given))
		for i := range given {
			if weights[i], err = newWeight(&given[i]); err != nil {
				return err
			}
		}
		return c.store.addModel(wait, out, func(ctx context.Context) (*tiered.Model, error) {
			return c.Publish(ctx, C.GoString(key), weights...)
		})
	})
}

//export goFind
func goFind(h handle, key, options *C.const_char, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(s *store) error {
		var o loadOptions
		if err := cmp.Or(required("key", key), decode("options", options, &o)); err != nil {
			return err
		}
		return s.addModel(wait, out, func(ctx context.Context) (*tiered.Model, error) {
			return s.Find(ctx, C.GoString(key), o.tiered())
		})
	})
}

//export goDraftBegin
func goDraftBegin(h handle, key, tensors *C.const_char, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(c *consumer) error {
		var infos []tiered.TensorInfo
		if err := cmp.Or(required("key", key), required("tensors", tensors), required("draft", out), decode("tensors", tensors, &infos)); err != nil {
			return err
		}
		return run(wait, func(ctx context.Context) error {
			d, err := c.Begin(ctx, C.GoString(key), infos)
			if err == nil {
				*out = handles.add(&draft{c.owned, d})
			}
			return err
		})
	})
}

//export goDraftWrite
func goDraftWrite(h handle, tensor *C.const_char, offset C.int64_t, piece *C.const_buffer, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(d *draft) error {
		if err := cmp.Or(required("tensor", tensor), required("piece", piece)); err != nil {
			return err
		}
		b, err := newBuffer(piece)
		if err != nil {
			return err
		}
		return run(wait, func(ctx context.Context) error {
			if b.device != 0 {
				return d.WriteDevice(ctx, C.GoString(tensor), int64(offset), b.device, b.bytes)
			}
			return d.Write(ctx, C.GoString(tensor), int64(offset), b.host)
		})
	})
}

//export goDraftCommit
func goDraftCommit(h handle, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(d *draft) error { return run(wait, d.Commit) })
}

//export goDraftClose
func goDraftClose(h handle) C.tierstore_status { return end[*draft](h) }
