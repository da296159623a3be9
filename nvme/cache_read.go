package nvme

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"
)

// windowSize is the most that is read at once for the sake of parts of chunks.
const windowSize = 16 * chunkSize

var windows = sync.Pool{New: func() any { return new([windowSize]byte) }}

// Read is [File.Read] on the payload. Every byte is checked before it returns:
// a bad one removes the entry, and is an [ErrDamaged] from then on.
func (e *Entry) Read(spans ...Span) error {
	return e.read(spans, func(dst []byte, off int64) (bool, error) {
		l := load{File: e.file, accept: e.isSound}
		err := l.run([]Span{{Dst: dst, Off: off}})
		return l.mappedBytes == int64(len(dst)), err
	})
}

// ReadAt is [File.ReadAt] on the payload, checked as Read is.
func (e *Entry) ReadAt(p []byte, off int64) (int, error) {
	if off >= e.Size() {
		return 0, io.EOF
	}
	n := int(min(int64(len(p)), e.Size()-max(off, 0)))
	err := e.read([]Span{{Dst: p[:n], Off: off}}, func(dst []byte, off int64) (bool, error) {
		_, err := e.file.ReadAt(dst, off)
		return false, err
	})
	switch {
	case err != nil:
		return 0, err
	case n < len(p):
		return n, io.EOF
	}
	return n, nil
}

// Align rounds an offset down to where a checksum starts.
func (e *Entry) Align(off int64) int64 { return off &^ (chunkSize - 1) }

// rawRead reads whole chunks from the file, and reports whether it has checked them on the way.
type rawRead func(dst []byte, off int64) (checked bool, err error)

func (e *Entry) read(spans []Span, raw rawRead) error {
	if err := e.damaged.Load(); err != nil {
		return *err
	}
	r := checkedRead{Entry: e, raw: raw, window: windows.Get().(*[windowSize]byte)}
	defer windows.Put(r.window)
	for _, s := range spans {
		if err := s.Validate(e.Size()); err != nil {
			return e.file.readError(err)
		}
		if err := r.span(s); err != nil {
			return e.fail(err)
		}
	}
	return nil
}

// checkedRead is one call of Read. A checksum covers a whole chunk, so long
// runs of chunks go straight to the caller's memory and all else through a window.
type checkedRead struct {
	*Entry
	raw    rawRead
	window *[windowSize]byte
	shown  extent // what of the payload is in the window
}

func (r *checkedRead) span(s Span) error {
	if !s.strided() {
		return r.run(s.Dst, s.Off, 0)
	}
	var ahead int64
	if s.Stride-s.Run <= nearby {
		ahead = s.extent().end
	}
	for len(s.Dst) > 0 {
		var run Span
		run, s = s.cut(s.Run)
		if err := r.run(run.Dst, run.Off, ahead); err != nil {
			return err
		}
	}
	return nil
}

// run fills dst from off. If it moves the window, the bytes up to ahead are worth having in it too.
func (r *checkedRead) run(dst []byte, off, ahead int64) error {
	for end := off + int64(len(dst)); off < end; {
		var n int64
		switch whole := (end - off) &^ (chunkSize - 1); {
		case r.shown.start <= off && off < r.shown.end:
			n = int64(copy(dst, r.window[off-r.shown.start:r.shown.len()]))
		case off%chunkSize == 0 && whole > 0:
			n = whole
			if err := r.chunks(dst[:n], off); err != nil {
				return err
			}
		default:
			start, stop := off&^(chunkSize-1), max(end, ahead)
			if end-off > windowSize/2 {
				stop = off + 1 // the rest is better read straight
			}
			r.shown = extent{start, min(roundUp(stop, chunkSize), start+windowSize, r.Size())}
			if err := r.chunks(r.window[:r.shown.len()], start); err != nil {
				return err
			}
		}
		dst, off = dst[n:], off+n
	}
	return nil
}

// chunks reads whole chunks, and checks them.
func (r *checkedRead) chunks(dst []byte, off int64) error {
	if checked, err := r.raw(dst, r.header.payload()+off); err != nil || checked {
		return err
	}
	if bad := r.firstBadChunk(dst, off); bad.len() > 0 {
		return damage(fmt.Sprintf("the %d bytes at %d fail their checksum", bad.len(), bad.start))
	}
	return nil
}

// isSound takes whole chunks, at an offset in the file.
func (e *Entry) isSound(data []byte, off int64) bool {
	return e.firstBadChunk(data, off-e.header.payload()).len() == 0
}

func (e *Entry) firstBadChunk(data []byte, off int64) extent {
	for chunk := range slices.Chunk(data, chunkSize) {
		if xxh3.Hash(chunk) != le.Uint64(e.sums[off/chunkSize*sumSize:]) {
			return extent{off, off + int64(len(chunk))}
		}
		off += chunkSize
	}
	return extent{}
}

// verify reads the whole payload, and tells progress of each piece from one of several goroutines.
func (e *Entry) verify(ctx context.Context, progress func(bytes int64)) error {
	readers, running := errgroup.WithContext(ctx)
	readers.SetLimit(8)
	for off := int64(0); off < e.Size() && running.Err() == nil; off += windowSize {
		readers.Go(func() error {
			buf := windows.Get().(*[windowSize]byte)
			defer windows.Put(buf)
			n := min(windowSize, e.Size()-off)
			defer progress(n)
			return e.Read(Span{Dst: buf[:n], Off: off})
		})
	}
	return cmp.Or(readers.Wait(), context.Cause(ctx))
}
