package remote

import (
	"context"
	"io"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/nvme"
)

const (
	// partSize is what a piece is split into while few others are on their way.
	// Origins cap each connection, so eight requests bring it sooner than one.
	partSize = 1 << 20
	// maxAhead is how many pieces are fetched beyond a sequential reader.
	maxAhead = 24
)

// flight brings one piece into the cache folder, for all who wait for it. It
// runs under its file's context and no caller's.
type flight struct {
	turn
	early *early // nil if readers must wait for the disk
	done  chan struct{}
	err   error
}

func (fl *flight) wait(ctx context.Context) error {
	select {
	case <-fl.done:
		return fl.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// fetch starts a piece's flight, or joins it.
func (f *File) fetch(piece int, urgent bool) *flight {
	f.mu.Lock()
	defer f.mu.Unlock()
	fl := f.flights[piece]
	if fl == nil {
		fl = f.launch(piece, urgent)
	}
	if urgent {
		f.model.gate.promote(&fl.turn)
	}
	return fl
}

// launch is called with f.mu held.
func (f *File) launch(piece int, urgent bool) *flight {
	m, fl := f.model, &flight{done: make(chan struct{})}
	if fl.err = f.wrong; fl.err == nil {
		fl.err = context.Cause(f.ctx)
	}
	if fl.err != nil {
		close(fl.done)
		return fl
	}
	f.flights[piece], fl.number = fl, m.started.Add(1)
	few := m.flying.Add(1) <= maxRequests/2
	// A piece that was here before must first be compared with what it was then.
	if _, again := f.seen[piece]; !again && (urgent || few) {
		fl.early = m.newEarly(f.pieceLen(piece))
	}
	f.work.Go(func() {
		fl.err = f.download(piece, fl, few)
		m.dropEarly(fl.early)
		m.flying.Add(-1)
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.flights, piece)
		close(fl.done)
	})
	return fl
}

// download puts a piece in the cache folder, unless another process does so first.
func (f *File) download(piece int, fl *flight, split bool) error {
	cache, key := f.model.cache, f.pieceKey(piece)
	unlock, err := cache.Claim(f.ctx, pieceKind, key)
	if err != nil {
		return err
	}
	defer unlock()
	if err := f.useCached(f.ctx, piece, func(*nvme.Entry) error { return nil }); !isMiss(err) {
		return err
	}
	length := f.pieceLen(piece)
	draft, err := cache.Create(f.ctx, pieceKind, key, length)
	if err != nil {
		return err
	}
	defer draft.Close()

	step := length
	if split || fl.urgent.Load() {
		step = partSize
	}
	parts, ctx := errgroup.WithContext(f.ctx)
	for off := int64(0); off < length; off += step {
		parts.Go(func() error {
			w := fl.early.tee(io.NewOffsetWriter(draft, off), off)
			return f.request(ctx, &fl.turn, w, pieceStart(piece)+off, min(step, length-off))
		})
	}
	if err := parts.Wait(); err != nil {
		return err
	}
	if fl.early != nil {
		close(fl.early.whole)
	}
	// A reader that has had the bytes may close at once, and expects them cached.
	entry, err := draft.Commit(context.WithoutCancel(f.ctx), length)
	if err != nil {
		return err
	}
	defer entry.Close()
	return f.see(piece, entry)
}

// request copies a range from the origin, when its turn comes.
func (f *File) request(ctx context.Context, turn *turn, w io.Writer, off, n int64) error {
	if f.model.cachedOnly {
		return origin.ErrUnreachable
	}
	err := f.model.gate.pass(ctx, turn, func() error { return f.model.retrier.Copy(ctx, w, f.object, off, n) })
	switch {
	case err == nil || isUncacheable(err):
		return err
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return failure{f.Name(), err}
}

// readAhead notes a read. If the origin is serving it, as many pieces are
// fetched beyond it as have been read in a row before it.
func (f *File) readAhead(piece int, missed bool) {
	most := int64(maxAhead)
	if limit := f.model.opts.Cache.Limit; limit > 0 {
		most = min(most, limit/4/pieceSize) // or they would evict each other unread
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.demand[piece] = true
	if !missed && !f.ahead[piece] {
		return
	}
	delete(f.ahead, piece)
	for n := 1; int64(n) <= most && piece+n < f.pieces && piece-n > doublings && f.demand[piece-n]; n++ {
		if next := piece + n; !f.ahead[next] && f.flights[next] == nil && f.model.flying.Load() < most+maxRequests/4 {
			f.ahead[next] = true
			f.launch(next, false) // a failure comes again when the piece is wanted
		}
	}
}
