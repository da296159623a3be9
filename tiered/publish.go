package tiered

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// Weight is a tensor that an engine has made. Its bytes are contiguous, in Host or else at Device.
type Weight struct {
	Name, DType string // a dtype of safetensors or GGUF: "BF16", "Q4_K"
	Shape       []int64
	Host        []byte
	Device      vram.Ptr
}

// Publish writes weights to the cache folder under a key, all or nothing, and
// returns them as a model. No process evicts them while it is loaded; after that,
// [Store.Find] finds them until one does. They replace what the key had, but
// models that are loaded keep their bytes.
//
// Device memory is read after the work queued on the consumer's stream so far.
// When Publish returns, nothing touches the weights any more.
func (c *Consumer) Publish(ctx context.Context, key string, weights ...Weight) (*Model, error) {
	o, err := catalog.NewOutline(key, convert(weights, func(w Weight) checkpoint.Tensor {
		return checkpoint.Tensor{Name: w.Name, DType: w.DType, Shape: slices.Clone(w.Shape)}
	}))
	for i := 0; err == nil && i < len(weights); i++ {
		if w := weights[i]; w.Device == 0 {
			err = o.CheckSize(i, int64(len(w.Host)))
		} else if w.Host != nil {
			err = fmt.Errorf("%w: the weight %s has both Host and Device", ErrArgument, errs.Quote(w.Name))
		}
	}
	if err != nil {
		return nil, err
	}
	leave, err := c.store.roster.Enter(backend.Set{c.device}) // the draft's own call would end early if the store closed it
	if err != nil {
		return nil, err
	}
	defer leave()
	d, err := c.begin(ctx, o)
	if err != nil {
		return nil, err
	}
	m, err := d.publish(ctx, weights)
	return m, errors.Join(err, d.Close())
}

func (d *Draft) publish(ctx context.Context, weights []Weight) (_ *Model, err error) {
	for i, w := range weights {
		if w.Device != 0 {
			err = d.WriteDevice(ctx, w.Name, 0, w.Device, d.draft.Tensors[i].Bytes)
		} else {
			err = d.Write(ctx, w.Name, 0, w.Host)
		}
		if err != nil {
			return nil, err
		}
	}
	src, err := d.draft.CommitAndOpen(ctx)
	if err != nil {
		return nil, err
	}
	s := d.consumer.store
	m, err := s.roster.Adopt(ctx, src, s.request(LoadOptions{}))
	return s.loaded(m, LoadOptions{}, err)
}
