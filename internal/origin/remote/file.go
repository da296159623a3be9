package remote

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/nvme"
)

// File is one version of a remote file. It reads as an [nvme.File] does, and is safe for concurrent use.
type File struct {
	model  *Model
	object origin.Object
	key    string     // names its bytes in the cache folder
	pieces int        // how many it has
	kept   *nvme.File // the copy that the origin's own client keeps, which then serves all reads

	ctx    context.Context
	cancel context.CancelCauseFunc
	work   sync.WaitGroup // flights

	checking sync.Mutex
	settled  atomic.Bool // checkOnce has come to a verdict
	verdict  error

	mu      sync.Mutex
	flights map[int]*flight
	seen    map[int]string // the versions of the pieces that were in the cache at some time
	demand  map[int]bool   // the pieces that Read has used
	ahead   map[int]bool   // those fetched ahead, and not read since
	wrong   error          // set once its bytes are known to be wrong
}

func (m *Model) newFile(o origin.Object) *File {
	f := &File{
		model: m, object: o,
		key:     fmt.Sprintf("%s %q %d %s", m.origin.Identity(), o.Name, o.Size, cmp.Or(o.SHA256, o.Version)),
		flights: map[int]*flight{}, seen: map[int]string{}, demand: map[int]bool{}, ahead: map[int]bool{},
	}
	if o.Size > 0 {
		f.pieces = pieceAt(o.Size-1) + 1
	}
	f.ctx, f.cancel = context.WithCancelCause(m.ctx)
	if keeper, ok := m.origin.(origin.Keeper); ok {
		kept, err := nvme.Open(keeper.Kept(o), m.opts.Cache.Mode, m.opts.Counters)
		if err == nil && kept.Size() == o.Size {
			f.kept = kept
		} else if err == nil {
			kept.Close()
		}
	}
	return f
}

// Name returns the file's URL.
func (f *File) Name() string { return f.model.root + "/" + f.object.Name }

// Size returns the file's length.
func (f *File) Size() int64 { return f.object.Size }

// Version names the file's contents, alike on every machine.
func (f *File) Version() string { return f.key }

// Close ends the file's transfers. Pieces that are complete stay in the cache folder.
func (f *File) Close() error {
	f.mu.Lock() // so that no flight starts after the wait does
	f.cancel(fmt.Errorf("%s: %w", text.Safe(f.Name()), os.ErrClosed))
	f.mu.Unlock()
	f.work.Wait()
	if f.kept != nil {
		return f.kept.Close()
	}
	return nil
}

// Read fills every span with the file's exact bytes, or returns an error. Once
// all of the file is there, it first has to match its published hash.
func (f *File) Read(spans ...nvme.Span) error {
	if f.kept == nil {
		return f.readPieces(spans, true)
	}
	if err := f.checkOnce(); err != nil {
		return err
	}
	return f.kept.Read(spans...)
}

// ReadAt implements [io.ReaderAt], for headers. It fetches nothing ahead, and
// leaves it to the caller to name the file in an origin's error.
func (f *File) ReadAt(p []byte, off int64) (int, error) {
	if f.kept != nil {
		return f.kept.ReadAt(p, off)
	}
	if off >= f.Size() {
		return 0, io.EOF
	}
	n := int(min(int64(len(p)), f.Size()-max(off, 0)))
	if err := f.readPieces([]nvme.Span{{Dst: p[:n], Off: off}}, false); err != nil {
		if named, ok := errors.AsType[failure](err); ok {
			err = failure{err: named.err}
		}
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

func (f *File) readPieces(spans []nvme.Span, readAhead bool) error {
	for _, s := range spans {
		if err := s.Validate(f.Size()); err != nil {
			return fmt.Errorf("reading %s: %w", text.Safe(f.Name()), err)
		}
	}
	var readers errgroup.Group
	readers.SetLimit(doublings + 2)
	for piece, spans := range cut(spans) {
		readers.Go(func() error { return f.readPiece(piece, spans, readAhead) })
	}
	if err := readers.Wait(); err != nil {
		return err
	}
	f.awaitLastCommits()
	f.mu.Lock()
	whole, wrong := len(f.seen) == f.pieces, f.wrong
	f.mu.Unlock()
	if whole && wrong == nil {
		return f.checkOnce()
	}
	return wrong
}

func (f *File) readPiece(piece int, spans []nvme.Span, readAhead bool) error {
	read := func(e *nvme.Entry) error { return e.Read(spans...) }
	err := f.useCached(f.ctx, piece, read)
	var fl *flight
	if isMiss(err) {
		fl = f.fetch(piece, true) // before any that follow it
	}
	if readAhead {
		f.readAhead(piece, isMiss(err))
	}
	if isMiss(err) {
		if fl.readEarly(spans) {
			return nil
		}
		if err = fl.err; err == nil {
			err = f.useCached(f.ctx, piece, read)
		}
	}
	if isMiss(err) {
		err = f.useFetched(f.ctx, piece, true, read)
	}
	if !isUncacheable(err) {
		return err
	}
	f.model.warnUncached.Do(func() {
		f.model.opts.Logger.Warn("what the cache folder cannot take is read from the origin each time", "model", text.Safe(f.model.root), "cause", err)
	})
	return f.readStraight(piece, spans)
}

func (f *File) pieceKey(piece int) string { return fmt.Sprintf("%s +%d", f.key, pieceStart(piece)) }

func (f *File) pieceLen(piece int) int64 {
	return min(pieceStart(piece+1), f.Size()) - pieceStart(piece)
}

// useCached calls use with a piece that the cache folder has.
func (f *File) useCached(ctx context.Context, piece int, use func(*nvme.Entry) error) error {
	entry, err := f.model.cache.Open(ctx, pieceKind, f.pieceKey(piece))
	if err != nil {
		return err
	}
	defer entry.Close()
	if err := f.see(piece, entry); err != nil {
		return err
	}
	return use(entry)
}

// useFetched calls use with a piece, after fetching it.
func (f *File) useFetched(ctx context.Context, piece int, urgent bool, use func(*nvme.Entry) error) error {
	const tries = 3
	for range tries {
		if err := f.fetch(piece, urgent).wait(ctx); err != nil {
			return err
		}
		if err := f.useCached(ctx, piece, use); !isMiss(err) {
			return err
		}
	}
	return fmt.Errorf("%w: pieces are lost from %s as fast as they arrive; raise the cache-size option", nvme.ErrCacheFull, f.model.cache.Dir())
}

// readStraight reads spans of one piece without the cache folder.
func (f *File) readStraight(piece int, spans []nvme.Span) error {
	start, end := int64(math.MaxInt64), int64(0)
	runs(spans, func(dst []byte, off int64) { start, end = min(start, off), max(end, off+int64(len(dst))) })
	buf := bytes.NewBuffer(spans[0].Dst[:0])
	direct := len(spans) == 1 && spans[0].Run == 0
	if !direct {
		buf = bytes.NewBuffer(make([]byte, 0, end-start))
	}
	var now turn
	now.urgent.Store(true)
	if err := f.request(f.ctx, &now, buf, pieceStart(piece)+start, end-start); err != nil || direct {
		return err
	}
	runs(spans, func(dst []byte, off int64) { copy(dst, buf.Bytes()[off-start:]) })
	return nil
}
