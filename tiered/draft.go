package tiered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/vram"
)

const (
	// A write goes in pieces, a few at once, so that download, checksum and disk overlap.
	draftPiece   = 1 << 20
	draftWriters = 4
)

var (
	draftPieces = sync.Pool{New: func() any { return new([draftPiece]byte) }}

	errDraftClosed    = fmt.Errorf("the draft is %w", ErrClosed)
	errDraftCommitted = fmt.Errorf("the draft is %w: it was committed", ErrClosed)
)

// Draft is weights being published piece by piece, so that they need never be
// in memory at once. It is safe for concurrent use, but writes that run at the
// same time must not overlap.
type Draft struct {
	*outline
	consumer *Consumer
	file     *nvme.Draft

	// inUse is held shared by every write, and exclusively by Commit and Close.
	inUse   sync.RWMutex
	over    error       // why it takes no more writes
	entry   *nvme.Entry // once committed
	unwatch func() bool // nil once closed
}

// outline is where tensors lie in the entry of a key.
type outline struct {
	key     string
	header  []byte
	size    int64
	tensors []checkpoint.Tensor
	byName  map[string]*checkpoint.Tensor
}

func newOutline(key string, infos []TensorInfo) (_ *outline, err error) {
	if err := checkKey(key); err != nil {
		return nil, err
	}
	o := &outline{key: key, tensors: make([]checkpoint.Tensor, len(infos)), byName: make(map[string]*checkpoint.Tensor, len(infos))}
	for i, t := range infos {
		o.tensors[i] = checkpoint.Tensor{Name: t.Name, DType: t.DType, Shape: slices.Clone(t.Shape)}
		o.byName[t.Name] = &o.tensors[i]
	}
	if o.header, o.size, err = checkpoint.Compose(o.tensors); err != nil {
		return nil, fmt.Errorf("%w: publishing %s: %w", ErrArgument, quote(key), err)
	}
	for i, t := range infos {
		if t.Bytes != 0 && t.Bytes != o.tensors[i].Bytes {
			return nil, wrongSize(&o.tensors[i], t.Bytes)
		}
	}
	return o, nil
}

// Begin is [Consumer.Publish] piece by piece. It reserves room in the cache
// folder for the tensors, whose Bytes may be left zero. The draft must be
// closed; closing the store does that too.
func (c *Consumer) Begin(ctx context.Context, key string, tensors []TensorInfo) (*Draft, error) {
	o, err := newOutline(key, tensors)
	if err != nil {
		return nil, err
	}
	return c.begin(ctx, o)
}

func (c *Consumer) begin(ctx context.Context, o *outline) (*Draft, error) {
	s := c.store
	if err := s.enter(); err != nil { // the call lasts until the draft is closed
		return nil, err
	}
	s.mu.Lock()
	closed := c.closed
	s.mu.Unlock()
	d, err := &Draft{outline: o, consumer: c}, errConsumerClosed
	if !closed {
		d.file, err = s.cache.Create(ctx, publishedKind, o.key, o.size)
	}
	if err != nil {
		s.calls.Done()
		return nil, err
	}
	d.inUse.Lock()
	d.unwatch = context.AfterFunc(s.ctx, func() { _ = d.Close() }) // a draft left behind is swept
	_, err = d.file.WriteAt(o.header, 0)
	d.inUse.Unlock()
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Write sets a tensor's bytes from off on. Pieces may come in any order.
func (d *Draft) Write(ctx context.Context, tensor string, off int64, host []byte) error {
	return d.write(ctx, tensor, off, int64(len(host)), func(_ context.Context, from, n, to int64) error {
		_, err := d.file.WriteAt(host[from:from+n], to)
		return err
	})
}

// WriteDevice is Write from n bytes of device memory, which are read after the
// work queued on the consumer's stream so far, and no longer once it returns.
func (d *Draft) WriteDevice(ctx context.Context, tensor string, off int64, src vram.Ptr, n int64) error {
	if src == 0 && n > 0 {
		return fmt.Errorf("%w: the device address of %s is null", ErrArgument, quote(tensor))
	}
	if err := d.consumer.Sync(ctx); err != nil {
		return err
	}
	return d.write(ctx, tensor, off, n, func(ctx context.Context, from, n, to int64) error {
		buf := draftPieces.Get().(*[draftPiece]byte)
		defer draftPieces.Put(buf)
		if err := d.consumer.store.pipe.ReadBack(ctx, buf[:n], src+vram.Ptr(from)); err != nil {
			return err
		}
		_, err := d.file.WriteAt(buf[:n], to)
		return err
	})
}

// write has move take each piece of size bytes from the caller's memory to the file.
func (d *Draft) write(ctx context.Context, tensor string, off, size int64, move func(ctx context.Context, from, n, to int64) error) error {
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	t := d.byName[tensor]
	switch {
	case d.over != nil:
		return d.over
	case t == nil:
		return fmt.Errorf("tensor %s %w in the draft of %s; name it in Begin", quote(tensor), ErrNotFound, quote(d.key))
	case off < 0 || size < 0 || off > t.Bytes-size:
		return fmt.Errorf("%w: %d bytes at offset %d lie outside the %d of %s", ErrArgument, size, off, t.Bytes, quote(tensor))
	}
	store := d.consumer.store.ctx
	writers, running := errgroup.WithContext(ctx)
	writers.SetLimit(draftWriters)
	for done := int64(0); done < size && running.Err() == nil && store.Err() == nil; {
		from, to := done, t.Offset+off+done
		n := min(size-done, draftPiece-to%draftPiece)
		writers.Go(func() error { return move(running, from, n, to) })
		done += n
	}
	return cmp.Or(writers.Wait(), context.Cause(ctx), context.Cause(store))
}

// Commit makes the weights appear under their key, for [Store.Find] and
// [LoadOptions.With]. They are safe from eviction until Close. If a byte was
// never written, Commit refuses and the draft stays open.
func (d *Draft) Commit(ctx context.Context) error {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	entry, err := d.commit(ctx)
	if err == nil {
		d.entry = entry
	}
	return err
}

// commit is called with inUse held.
func (d *Draft) commit(ctx context.Context) (*nvme.Entry, error) {
	if err := cmp.Or(d.over, context.Cause(ctx)); err != nil {
		return nil, err
	}
	gap := d.file.Written()
	for _, t := range d.tensors {
		if gap < t.Offset+t.Bytes {
			return nil, fmt.Errorf("%w: byte %d of %s was never written; write all of every tensor before Commit",
				ErrArgument, gap-t.Offset, quote(t.Name))
		}
	}
	entry, err := d.file.Commit(ctx, d.size)
	if d.over = errDraftCommitted; err != nil {
		d.over = errDraftClosed
	}
	return entry, err
}

// Close discards the draft, or after Commit lets the weights be evicted. A later Close does nothing.
func (d *Draft) Close() error {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	if d.unwatch == nil {
		return nil
	}
	defer d.consumer.store.calls.Done()
	d.unwatch()
	d.unwatch, d.over = nil, cmp.Or(d.consumer.store.lost(), errDraftClosed)
	if d.entry != nil {
		return d.entry.Close()
	}
	return d.file.Close()
}
