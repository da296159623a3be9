package nvme

import (
	"io"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// gatherWindow is how much one pread fetches to pick short runs from.
	gatherWindow = 128 << 10
	// gatherStride is the longest stride at which copying the gaps too is
	// cheaper than a pread for each run.
	gatherStride = 8 << 10
	// prefetchStep is the default readahead, to which the kernel cuts a longer request.
	prefetchStep = 128 << 10
)

var gatherWindows = sync.Pool{New: func() any { return new([gatherWindow]byte) }}

// readBuffered reads s through the page cache.
func (f *File) readBuffered(s Span) error {
	if !s.strided() {
		_, err := f.preadFull(s.Dst, s.Off)
		return err
	}
	if s.Stride <= gatherStride {
		return f.readShortRuns(s)
	}
	for len(s.Dst) > 0 {
		var run Span
		run, s = s.cut(s.Run)
		if _, err := f.preadFull(run.Dst, run.Off); err != nil {
			return err
		}
	}
	return nil
}

func (f *File) readShortRuns(s Span) error {
	window := gatherWindows.Get().(*[gatherWindow]byte)
	defer gatherWindows.Put(window)
	for len(s.Dst) > 0 {
		var piece Span
		piece, s = s.cut(gatherWindow)
		src := window[:piece.extent().len()]
		if _, err := f.preadFull(src, piece.Off); err != nil {
			return err
		}
		piece.gather(src)
	}
	return nil
}

func (f *File) preadFull(dst []byte, off int64) (done int, err error) {
	for done < len(dst) {
		n, err := uninterrupted(func() (int, error) { return f.sys.pread(f.fd, dst[done:], off+int64(done)) })
		if err != nil {
			return done, err
		}
		if n == 0 {
			return done, io.ErrUnexpectedEOF
		}
		done += n
	}
	return done, nil
}

// prefetch starts reading all the scattered spans into the page cache, so that
// they wait for the disk together rather than in turn.
func (f *File) prefetch(spans []Span) {
	var pending extent
	for _, s := range spans {
		if !scattered(s) {
			continue
		}
		for len(s.Dst) > 0 {
			var part Span
			if s.strided() && s.Stride-s.Run > nearby {
				part, s = s.cut(s.Run)
			} else {
				part, s = s, Span{}
			}
			joined, near := pending.join(part.extent())
			if !near || pending.len() == 0 {
				f.willNeed(pending)
				joined = part.extent()
			}
			pending = joined
		}
	}
	f.willNeed(pending)
}

func (f *File) willNeed(e extent) {
	for off := e.aligned(pageSize).start; off < e.end; off += prefetchStep {
		f.advise(off, min(prefetchStep, e.end-off), unix.FADV_WILLNEED)
	}
}
