package remote

import (
	"io"
	"sync"

	"github.com/tierstore/tierstore/nvme"
)

// maxEarlyBytes bounds a model's early copies, and so how far readers can run ahead of the disk.
const maxEarlyBytes = 48 << 20

// early is a copy of a piece in memory. It serves readers while the piece's
// commit waits for the disk, which can take as long as the transfer did.
type early struct {
	size  int64
	data  func() []byte // made on first use, so that clearing it holds up no request
	whole chan struct{} // closed once data is complete
}

// newEarly returns nil if the model has too many.
func (m *Model) newEarly(n int64) *early {
	if m.earlyBytes.Add(n) > maxEarlyBytes {
		m.earlyBytes.Add(-n)
		return nil
	}
	return &early{n, sync.OnceValue(func() []byte { return make([]byte, n) }), make(chan struct{})}
}

func (m *Model) dropEarly(e *early) {
	if e != nil {
		m.earlyBytes.Add(-e.size)
	}
}

// tee returns a writer to w and, if there is a copy, to that from off on.
func (e *early) tee(w io.Writer, off int64) io.Writer {
	if e == nil {
		return w
	}
	return io.MultiWriter(w, io.NewOffsetWriter(e, off))
}

func (e *early) WriteAt(p []byte, off int64) (int, error) { return copy(e.data()[off:], p), nil }

func (e *early) isWhole() bool {
	if e == nil {
		return false
	}
	select {
	case <-e.whole:
		return true
	default:
		return false
	}
}

// readEarly fills spans from the flight's copy. If it reports false, the flight has ended.
func (fl *flight) readEarly(spans []nvme.Span) bool {
	var whole chan struct{}
	if fl.early != nil {
		whole = fl.early.whole
	}
	select {
	case <-whole:
		runs(spans, func(dst []byte, off int64) { copy(dst, fl.early.data()[off:]) })
		return true
	case <-fl.done:
		return false
	}
}

// awaitLastCommits waits for the disk if all of the file has arrived, so that
// the read that completes a file is still the one that checks its hash.
func (f *File) awaitLastCommits() {
	var last []*flight
	f.mu.Lock()
	for piece, fl := range f.flights {
		if _, seen := f.seen[piece]; !seen && fl.early.isWhole() {
			last = append(last, fl)
		}
	}
	arrived := len(f.seen)+len(last) == f.pieces
	f.mu.Unlock()
	if arrived {
		for _, fl := range last {
			<-fl.done
		}
	}
}
