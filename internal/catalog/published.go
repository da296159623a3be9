package catalog

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/nvme"
)

const (
	// publishedKind is the kind of the cache entries that hold published weights.
	publishedKind = "weights"
	maxKeyBytes   = 64 << 10
)

// Named returns a source with no files yet, named after a key.
func Named(key string) *Source {
	return newSource(&checkpoint.Checkpoint{Name: text.Safe(fmt.Sprintf("%.80s", key)), Format: "safetensors"})
}

// Join adds the weights that were published under each key.
func (src *Source) Join(ctx context.Context, cache *nvme.Cache, keys []string) error {
	for _, key := range keys {
		if err := checkKey(key); err != nil {
			return err
		}
		entry, err := cache.Open(ctx, publishedKind, key)
		if err == nil {
			err = src.join(key, entry)
		}
		if errors.Is(err, nvme.ErrNoEntry) || errors.Is(err, nvme.ErrDamaged) {
			return fmt.Errorf("the weights under the key %s were %w (%s); publish them again", errs.Quote(key), errs.ErrNotFound, err.Error())
		} else if err != nil {
			return err
		}
	}
	return nil
}

// join adds an entry's tensors. The entry is src's to close, even after an error.
func (src *Source) join(key string, entry *nvme.Entry) error {
	src.Opened, src.Keys = append(src.Opened, entry), append(src.Keys, key)
	tensors, err := checkpoint.ReadComposed(entry, entry.Size())
	if err != nil {
		return err
	}
	had := src.index()
	for _, t := range tensors {
		if _, repeated := had[t.Name]; repeated {
			return fmt.Errorf("%w: tensor %s is both in %s and under the key %s; publish it by another name",
				errs.ErrArgument, errs.Quote(t.Name), src.Name, errs.Quote(key))
		}
		t.File = len(src.Opened) - 1
		src.Tensors = append(src.Tensors, t)
	}
	return nil
}

func checkKey(key string) error {
	if key == "" || len(key) > maxKeyBytes {
		return fmt.Errorf("%w: a key takes from 1 to %d bytes, not %d", errs.ErrArgument, maxKeyBytes, len(key))
	}
	return nil
}
