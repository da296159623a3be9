package tiered

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Lease holds groups in place for a consumer.
type Lease struct {
	consumer  *Consumer
	model     *Model
	groups    []*prefetch.Group
	fewGroups [2]*prefetch.Group // spares most leases an allocation

	// Set by the grant.
	id             uint64
	index          int // in consumer.leases; guarded by Store.mu
	arrivals       []arrival
	uploaded, read int64

	grants    []*grant // on a connected store
	fewGrants [1]*grant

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

// each yields the lease's groups.
func (l *Lease) each(yield func(*group) bool) {
	for _, g := range l.groups {
		if !yield(g.Ref.(*group)) {
			return
		}
	}
}

// String names the lease's model and groups.
func (l *Lease) String() string {
	var names []string
	for g := range l.each {
		names = append(names, text.Safe(g.Name))
	}
	return fmt.Sprintf("%s of %s", summarize(names), quote(l.model.name))
}

// Tensor finds a tensor by name. If the lease has several slices of it, as of
// a tensor that holds many experts, use [Lease.Tensors].
func (l *Lease) Tensor(name string) (Tensor, error) {
	if l.released.Load() {
		return Tensor{}, ErrReleased
	}
	var found Tensor
	for g := range l.each {
		i, ok := g.byName()[name]
		if !ok {
			continue
		}
		if i < 0 || found.Group != "" && found.Ptr != l.tensor(g, &g.Items[i]).Ptr {
			return Tensor{}, fmt.Errorf("%w: %s holds %s more than once; range over Tensors", ErrArgument, l, quote(name))
		}
		found = l.tensor(g, &g.Items[i])
	}
	if found.Group == "" {
		return found, fmt.Errorf("tensor %s %w in %s", quote(name), ErrNotFound, l)
	}
	return found, nil
}

// Tensors yields the tensors of each group in turn, and none after Release.
func (l *Lease) Tensors() iter.Seq[Tensor] {
	return func(yield func(Tensor) bool) {
		for g := range l.each {
			for i := range g.Items {
				if l.released.Load() || !yield(l.tensor(g, &g.Items[i])) {
					return
				}
			}
		}
	}
}

func (l *Lease) tensor(g *group, item *layout.Item) Tensor {
	t := Tensor{Group: g.Name, TensorInfo: TensorInfo{item.Name, l.model.source.Tensors[item.Tensor].DType, item.Shape, item.Bytes()}}
	switch {
	case t.Bytes == 0:
	case g.Expert:
		t.Ptr = vram.Ptr(g.blocks[0].address.Load()) + vram.Ptr(item.Offset)
	default:
		t.Ptr = l.model.base + vram.Ptr(item.Offset)
	}
	return t
}

// Moved returns the bytes that were uploaded, and read from files, to make this
// lease, whether on demand or ahead of it.
func (l *Lease) Moved() (uploaded, read int64) { return l.uploaded, l.read }

// ReadAt copies a leased tensor's bytes, from off on, into dst. It waits for the consumer's stream first.
func (l *Lease) ReadAt(ctx context.Context, dst []byte, t Tensor, off int64) error {
	l.releasing.Lock()
	defer l.releasing.Unlock()
	if l.released.Load() {
		return ErrReleased
	}
	if !l.holds(t) || off < 0 || off > t.Bytes-int64(len(dst)) {
		return fmt.Errorf("%w: %s has no %d bytes at offset %d of %s", ErrArgument, l, len(dst), off, quote(t.Name))
	}
	if err := l.consumer.awaitStream(ctx); err != nil {
		return err
	}
	return l.consumer.store.pipe.ReadBack(ctx, dst, t.Ptr+vram.Ptr(off))
}

func (l *Lease) holds(t Tensor) bool {
	same := func(g *group, i int) bool {
		own := l.tensor(g, &g.Items[i])
		return own.Ptr == t.Ptr && own.Bytes == t.Bytes
	}
	for g := range l.each {
		if g.Name != t.Group {
			continue
		}
		if i, ok := g.byName()[t.Name]; !ok || i >= 0 {
			return ok && same(g, i)
		}
		for i := range g.Items {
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
	end, err := l.markEnd()
	if err != nil {
		return fmt.Errorf("releasing %s: %w", l, err)
	}
	l.released.Store(true)
	l.consumer.store.placer.release(l, end)
	return nil
}

func (s local) release(l *Lease, end *vram.Fence) {
	if end != nil {
		for g := range l.each {
			s.pool.Used(end, g.memory...)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.revoke(l)
	l.consumer.advance()
}

// markEnd returns the end of the lease's work, or nil if there can be none left.
func (l *Lease) markEnd() (*vram.Fence, error) {
	stream := l.consumer.stream
	end, err := stream.Fence()
	switch {
	case errors.Is(err, ErrDeviceLost): // the memory will have no other user
		return nil, nil
	case err != nil && !errors.Is(err, vram.ErrCapturing) && unlessLost(stream.Sync()) == nil:
		return nil, nil // without a fence, only an idle stream is safe
	}
	return end, err
}

// leases returns all that are out. It is called with Store.mu held.
func (s *Store) leases() (all []*Lease) {
	for _, c := range s.consumers {
		all = append(all, c.leases...)
	}
	return all
}
