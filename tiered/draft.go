package tiered

import (
	"context"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// Draft is weights being published piece by piece, so that they need never be
// in memory at once. It is safe for concurrent use, but writes that run at the
// same time must not overlap.
type Draft struct {
	consumer *Consumer
	draft    *catalog.Draft
}

// Begin is [Consumer.Publish] piece by piece. It reserves room in the cache
// folder for the tensors, whose Bytes may be left zero. The draft must be
// closed; closing the store does that too.
func (c *Consumer) Begin(ctx context.Context, key string, tensors []TensorInfo) (*Draft, error) {
	o, err := catalog.NewOutline(key, convert(tensors, func(t TensorInfo) checkpoint.Tensor {
		return checkpoint.Tensor{Name: t.Name, DType: t.DType, Shape: slices.Clone(t.Shape)}
	}))
	for i := 0; err == nil && i < len(tensors); i++ {
		if tensors[i].Bytes != 0 {
			err = o.CheckSize(i, tensors[i].Bytes)
		}
	}
	if err != nil {
		return nil, err
	}
	return c.begin(ctx, o)
}

func (c *Consumer) begin(ctx context.Context, o *catalog.Outline) (*Draft, error) {
	r := c.store.roster
	closed, err := r.Enter(backend.Set{c.device}) // the call lasts until the draft is closed
	if err != nil {
		return nil, err
	}
	_, done, err := c.consumer.Stream()
	if err != nil {
		closed()
		return nil, err
	}
	done()
	d, err := o.Begin(ctx, r.Context(), r.Cache, closed)
	if err != nil {
		return nil, err
	}
	return &Draft{c, d}, nil
}

// Write sets a tensor's bytes from off on. Pieces may come in any order.
func (d *Draft) Write(ctx context.Context, tensor string, off int64, host []byte) error {
	return d.draft.Write(ctx, tensor, off, host)
}

// WriteDevice is Write from n bytes of device memory, which are read after the
// work queued on the consumer's stream so far, and no longer once it returns.
func (d *Draft) WriteDevice(ctx context.Context, tensor string, off int64, src vram.Ptr, n int64) error {
	if src == 0 && n > 0 {
		return fmt.Errorf("%w: the device address of %s is null", ErrArgument, errs.Quote(tensor))
	}
	if err := d.consumer.Sync(ctx); err != nil {
		return err
	}
	return d.draft.WriteFrom(ctx, tensor, off, n, func(ctx context.Context, dst []byte, from int64) error {
		return d.consumer.port.ReadBack(ctx, dst, src+vram.Ptr(from))
	})
}

// Commit makes the weights appear under their key, for [Store.Find] and
// [LoadOptions.With]. They are safe from eviction until Close. If a byte was
// never written, Commit refuses and the draft stays open.
func (d *Draft) Commit(ctx context.Context) error { return d.draft.Commit(ctx) }

// Close discards the draft, or after Commit lets the weights be evicted. A later Close does nothing.
func (d *Draft) Close() error { return d.draft.Close() }
