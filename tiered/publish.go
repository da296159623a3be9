package tiered

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/vram"
)

const (
	// publishedKind is the kind of the cache entries that hold published weights.
	publishedKind = "weights"
	maxKeyBytes   = 64 << 10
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
	infos := make([]TensorInfo, len(weights))
	for i, w := range weights {
		infos[i] = TensorInfo{Name: w.Name, DType: w.DType, Shape: w.Shape}
	}
	o, err := newOutline(key, infos)
	if err != nil {
		return nil, err
	}
	for i, w := range weights {
		switch want := o.tensors[i].Bytes; {
		case w.Device != 0 && w.Host != nil:
			return nil, fmt.Errorf("%w: the weight %s has both Host and Device", ErrArgument, quote(w.Name))
		case w.Device == 0 && int64(len(w.Host)) != want:
			return nil, wrongSize(&o.tensors[i], int64(len(w.Host)))
		}
	}
	// The draft's own call would end early if the store closed it.
	if err := c.store.enter(); err != nil {
		return nil, err
	}
	defer c.store.calls.Done()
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
			err = d.WriteDevice(ctx, w.Name, 0, w.Device, d.tensors[i].Bytes)
		} else {
			err = d.Write(ctx, w.Name, 0, w.Host)
		}
		if err != nil {
			return nil, err
		}
	}
	// The model takes over this very entry: by key, it could get a rival writer's.
	d.inUse.Lock()
	entry, err := d.commit(ctx)
	d.inUse.Unlock()
	if err != nil {
		return nil, err
	}
	src := publishedSource(d.key)
	if err := src.join(d.key, entry); err != nil {
		return nil, errors.Join(err, src.close())
	}
	return d.consumer.store.adopt(ctx, src, LoadOptions{})
}

// Find loads the weights that this or an earlier process published under a key.
// An [ErrNotFound] means that they are absent, were evicted or were found
// damaged, and must be made again.
func (s *Store) Find(ctx context.Context, key string, opts LoadOptions) (*Model, error) {
	if err := s.enter(); err != nil {
		return nil, err
	}
	defer s.calls.Done()
	opts.With = append([]string{key}, opts.With...)
	return s.adopt(ctx, publishedSource(key), opts)
}

// publishedSource returns a source with no files yet, named after a key.
func publishedSource(key string) *source {
	return newSource(&checkpoint.Checkpoint{Name: text.Safe(fmt.Sprintf("%.80s", key)), Format: "safetensors"})
}

// joinPublished adds the weights under each key to src.
func (s *Store) joinPublished(ctx context.Context, src *source, keys []string) error {
	for _, key := range keys {
		if err := checkKey(key); err != nil {
			return err
		}
		entry, err := s.cache.Open(ctx, publishedKind, key)
		if err == nil {
			err = src.join(key, entry)
		}
		if errors.Is(err, nvme.ErrNoEntry) || errors.Is(err, ErrDamaged) {
			return fmt.Errorf("the weights under the key %s were %w (%s); publish them again", quote(key), ErrNotFound, err.Error())
		} else if err != nil {
			return err
		}
	}
	return nil
}

// join adds an entry's tensors. The entry is src's to close, even after an error.
func (src *source) join(key string, entry *nvme.Entry) error {
	src.files, src.keys = append(src.files, entry), append(src.keys, key)
	tensors, err := checkpoint.ReadComposed(entry, entry.Size())
	if err != nil {
		return err
	}
	had := src.index()
	for _, t := range tensors {
		if _, repeated := had[t.Name]; repeated {
			return fmt.Errorf("%w: tensor %s is both in %s and under the key %s; publish it by another name",
				ErrArgument, quote(t.Name), src.Name, quote(key))
		}
		t.File = len(src.files) - 1
		src.Tensors = append(src.Tensors, t)
	}
	return nil
}

func checkKey(key string) error {
	if key == "" || len(key) > maxKeyBytes {
		return fmt.Errorf("%w: a key takes from 1 to %d bytes, not %d", ErrArgument, maxKeyBytes, len(key))
	}
	return nil
}

func wrongSize(t *checkpoint.Tensor, given int64) error {
	return fmt.Errorf("%w: %s is %s%v, which takes %d bytes, but %d were given", ErrArgument, quote(t.Name), t.DType, t.Shape, t.Bytes, given)
}
