package tiered

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/vram"
)

// Lease holds groups in place for a consumer.
type Lease struct {
	consumer  *Consumer
	model     *Model
	lease     backend.Lease
	groups    []int
	fewGroups [2]int // spares most leases an allocation

	releasing sync.Mutex
	released  atomic.Bool
}

// Tensor is a leased tensor, or slice of one.
type Tensor struct {
	TensorInfo
	Group string
	// Ptr is aligned to 256 bytes, and zero for an empty tensor. It is valid for
	// work queued on the consumer's stream until the lease's Release.
	Ptr vram.Ptr
}

// String names the lease's model and groups.
func (l *Lease) String() string { return l.model.model.Describe(l.model.Name(), l.groups) }

// Tensor finds a tensor by name. If the lease has several slices of it, as of
// a tensor that holds many experts, use [Lease.Tensors].
func (l *Lease) Tensor(name string) (Tensor, error) {
	if l.released.Load() {
		return Tensor{}, ErrReleased
	}
	var found Tensor
	for _, g := range l.groups {
		i, ok := l.model.model.Item(g, name)
		if !ok {
			continue
		}
		if i == catalog.Repeated || found.Group != "" && found.Ptr != l.tensor(g, i).Ptr {
			return Tensor{}, fmt.Errorf("%w: %s holds %s more than once; range over Tensors", ErrArgument, l, errs.Quote(name))
		}
		found = l.tensor(g, i)
	}
	if found.Group == "" {
		return found, fmt.Errorf("tensor %s %w in %s", errs.Quote(name), ErrNotFound, l)
	}
	return found, nil
}

// Tensors yields the tensors of each group in turn, and none after Release.
func (l *Lease) Tensors() iter.Seq[Tensor] {
	return func(yield func(Tensor) bool) {
		for _, g := range l.groups {
			for i := range l.model.model.Groups[g].Items {
				if l.released.Load() || !yield(l.tensor(g, i)) {
					return
				}
			}
		}
	}
}

func (l *Lease) tensor(group, index int) Tensor {
	return l.model.tensor(&l.model.model.Groups[group], index, func() vram.Ptr { return l.lease.Base(group) })
}

// tensor describes one of a group's items, given where the group lies.
func (m *Model) tensor(g *layout.Group, index int, base func() vram.Ptr) Tensor {
	item := &g.Items[index]
	t := Tensor{Group: g.Name, TensorInfo: TensorInfo{item.Name, m.model.Tensors[item.Tensor].DType, item.Shape, item.Bytes()}}
	if t.Bytes > 0 {
		t.Ptr = base() + vram.Ptr(item.Offset)
	}
	return t
}

// Moved returns the bytes that were uploaded, and read from files, to make this
// lease, whether on demand or ahead of it.
func (l *Lease) Moved() (uploaded, read int64) { return l.lease.Moved() }

// ReadAt copies a leased tensor's bytes, from off on, into dst. It waits for the consumer's stream first.
func (l *Lease) ReadAt(ctx context.Context, dst []byte, t Tensor, off int64) error {
	l.releasing.Lock()
	defer l.releasing.Unlock()
	if l.released.Load() {
		return ErrReleased
	}
	if !l.holds(t) || off < 0 || off > t.Bytes-int64(len(dst)) {
		return fmt.Errorf("%w: %s has no %d bytes at offset %d of %s", ErrArgument, l, len(dst), off, errs.Quote(t.Name))
	}
	if err := l.consumer.awaitStream(ctx); err != nil {
		return err
	}
	return l.consumer.port.ReadBack(ctx, dst, t.Ptr+vram.Ptr(off))
}

func (l *Lease) holds(t Tensor) bool {
	m := l.model.model
	same := func(g, i int) bool {
		own := l.tensor(g, i)
		return own.Ptr == t.Ptr && own.Bytes == t.Bytes
	}
	for _, g := range l.groups {
		if m.Groups[g].Name != t.Group {
			continue
		}
		if i, ok := m.Item(g, t.Name); !ok || i != catalog.Repeated {
			return ok && same(g, i)
		}
		for i := range m.Groups[g].Items {
			if same(g, i) {
				return true
			}
		}
	}
	return false
}

// Release ends the lease. It does not wait: the memory is reused only after the
// work queued on the consumer's stream so far. A second Release does nothing.
// It fails, and the lease goes on, only if the stream cannot be marked, as
// during a graph capture. On a lost device it succeeds.
func (l *Lease) Release() error {
	l.releasing.Lock()
	defer l.releasing.Unlock()
	if l.released.Load() {
		return nil
	}
	err := l.lease.Release()
	l.released.Store(err == nil)
	return err
}
