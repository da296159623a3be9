package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/nvme"
)

const (
	// A write goes in pieces, a few at once, so that download, checksum and disk overlap.
	draftPiece   = 1 << 20
	draftWriters = 4
)

var (
	draftPieces = sync.Pool{New: func() any { return new([draftPiece]byte) }}

	errDraftClosed    = fmt.Errorf("the draft is %w", errs.ErrClosed)
	errDraftCommitted = fmt.Errorf("the draft is %w: it was committed", errs.ErrClosed)
)

// Draft is weights being published piece by piece. Writes that run at the same time must not overlap.
type Draft struct {
	*Outline
	file   *nvme.Draft
	life   context.Context
	closed func()

	// inUse is held shared by every write, and exclusively by Commit and Close.
	inUse   sync.RWMutex
	over    error       // why it takes no more writes
	entry   *nvme.Entry // once committed
	unwatch func() bool // nil once closed
}

// Begin reserves room in the cache folder. The draft is closed when life ends, if not before.
// Either then or if Begin fails, closed is called.
func (o *Outline) Begin(ctx, life context.Context, cache *nvme.Cache, closed func()) (*Draft, error) {
	file, err := cache.Create(ctx, publishedKind, o.key, o.size)
	if err != nil {
		closed()
		return nil, err
	}
	d := &Draft{Outline: o, file: file, life: life, closed: closed}
	d.inUse.Lock()
	d.unwatch = context.AfterFunc(life, func() { _ = d.Close() }) // a draft left behind is swept
	_, err = file.WriteAt(o.header, 0)
	d.inUse.Unlock()
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Write sets a tensor's bytes from off on.
func (d *Draft) Write(ctx context.Context, tensor string, off int64, data []byte) error {
	return d.write(ctx, tensor, off, int64(len(data)), func(_ context.Context, from, n, to int64) error {
		_, err := d.file.WriteAt(data[from:from+n], to)
		return err
	})
}

// WriteFrom is Write of size bytes that read fetches, a piece at a time and several at once.
func (d *Draft) WriteFrom(ctx context.Context, tensor string, off, size int64, read func(ctx context.Context, dst []byte, from int64) error) error {
	return d.write(ctx, tensor, off, size, func(ctx context.Context, from, n, to int64) error {
		buf := draftPieces.Get().(*[draftPiece]byte)
		defer draftPieces.Put(buf)
		if err := read(ctx, buf[:n], from); err != nil {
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
		return fmt.Errorf("tensor %s %w in the draft of %s; name it in Begin", errs.Quote(tensor), errs.ErrNotFound, errs.Quote(d.key))
	case off < 0 || size < 0 || off > t.Bytes-size:
		return fmt.Errorf("%w: %d bytes at offset %d lie outside the %d of %s", errs.ErrArgument, size, off, t.Bytes, errs.Quote(tensor))
	}
	writers, running := errgroup.WithContext(ctx)
	writers.SetLimit(draftWriters)
	for done := int64(0); done < size && running.Err() == nil && d.life.Err() == nil; {
		from, to := done, t.Offset+off+done
		n := min(size-done, draftPiece-to%draftPiece)
		writers.Go(func() error { return move(running, from, n, to) })
		done += n
	}
	return cmp.Or(writers.Wait(), context.Cause(ctx), context.Cause(d.life))
}

// Commit makes the weights appear under their key, safe from eviction until Close.
// If a byte was never written, it refuses and the draft stays open.
func (d *Draft) Commit(ctx context.Context) error {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	entry, err := d.commit(ctx)
	if err == nil {
		d.entry = entry
	}
	return err
}

// CommitAndOpen is Commit, and hands this very entry to a source: by key, it could get a rival writer's.
func (d *Draft) CommitAndOpen(ctx context.Context) (*Source, error) {
	d.inUse.Lock()
	entry, err := d.commit(ctx)
	d.inUse.Unlock()
	if err != nil {
		return nil, err
	}
	src := Named(d.key)
	if err := src.join(d.key, entry); err != nil {
		return nil, errors.Join(err, src.Close())
	}
	return src, nil
}

func (d *Draft) commit(ctx context.Context) (*nvme.Entry, error) {
	if err := cmp.Or(d.over, context.Cause(ctx)); err != nil {
		return nil, err
	}
	gap := d.file.Written()
	for _, t := range d.Tensors {
		if gap < t.Offset+t.Bytes {
			return nil, fmt.Errorf("%w: byte %d of %s was never written; write all of every tensor before Commit",
				errs.ErrArgument, gap-t.Offset, errs.Quote(t.Name))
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
	defer d.closed()
	d.unwatch()
	d.unwatch, d.over = nil, cmp.Or(context.Cause(d.life), errDraftClosed)
	if d.entry != nil {
		return d.entry.Close()
	}
	return d.file.Close()
}
