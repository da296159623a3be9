package trace

import (
	"errors"
	"fmt"
	"io"
	"strconv"
	"sync"
	"time"
)

const (
	// maxBacklog is how many bytes may wait for the disk. It also keeps every line readable.
	maxBacklog = maxLine
	// writePause lets records gather, so that a busy store does not pay a system call for each.
	writePause = 10 * time.Millisecond
)

var errBehind = errors.New("the disk could not keep up, so the trace ends early; record to a faster disk")

// Writer records a trace. Its methods only append to a buffer, which a goroutine
// writes out, so they may be called under a lock. If the destination fails or
// falls too far behind, recording stops and Close says why.
//
// A Writer is safe for concurrent use. A nil or closed one records nothing.
type Writer struct {
	pending chan struct{} // backlog may have something
	closing chan struct{}
	done    chan struct{}

	mu      sync.Mutex
	backlog []byte
	closed  bool
	err     error
}

// NewWriter starts a trace on dst. The caller must Close the Writer, and then dst.
func NewWriter(dst io.Writer) *Writer {
	w := &Writer{pending: make(chan struct{}, 1), closing: make(chan struct{}), done: make(chan struct{})}
	w.add(version, func(l line) line { return l.int(formatVersion) })
	go w.drain(dst)
	return w
}

// Group declares a group, which must come before any record that names it.
func (w *Writer) Group(model, group string, bytes int64, expert bool) {
	w.add(Declare, func(l line) line {
		return strconv.AppendBool(l.group(model, group).key("bytes").int(bytes).key("expert"), expert)
	})
}

// Acquire records a lease. No other lease may have its id until Release.
func (w *Writer) Acquire(consumer int, id uint64, model string, groups []string) {
	w.add(Acquire, func(l line) line {
		return l.groups(model, groups).key("consumer").int(int64(consumer)).key("id").uint(id)
	})
}

// Release records the end of a lease.
func (w *Writer) Release(id uint64) {
	w.add(Release, func(l line) line { return l.uint(id) })
}

// Hint records a hint. No groups withdraw the consumer's hints.
func (w *Writer) Hint(consumer int, model string, groups []string) {
	w.add(Hint, func(l line) line { return l.groups(model, groups).key("consumer").int(int64(consumer)) })
}

// Pin records that exactly these groups were loaded and pinned.
func (w *Writer) Pin(model string, groups []string) {
	w.add(Pin, func(l line) line { return l.groups(model, groups) })
}

// Unpin records that exactly these groups were unpinned.
func (w *Writer) Unpin(model string, groups []string) {
	w.add(Unpin, func(l line) line { return l.groups(model, groups) })
}

// Priority records a model's new priority.
func (w *Writer) Priority(model string, p int) {
	w.add(Priority, func(l line) line { return l.int(int64(p)).key("model").model(model) })
}

// Sleep records that a model left the top tier.
func (w *Writer) Sleep(model string) {
	w.add(Sleep, func(l line) line { return l.model(model) })
}

// Wake records that exactly these groups were brought back, in this order.
func (w *Writer) Wake(model string, groups []string) {
	w.add(Wake, func(l line) line { return l.model(model).key("groups").groups(model, groups) })
}

// Unload records that a model is gone, with its pins. Its name is free again.
func (w *Writer) Unload(model string) {
	w.add(Unload, func(l line) line { return l.model(model) })
}

// EndConsumer records that a consumer was closed.
func (w *Writer) EndConsumer(consumer int) {
	w.add(EndConsumer, func(l line) line { return l.int(int64(consumer)) })
}

// Close waits until all is written, and returns why recording stopped early, if it did.
func (w *Writer) Close() error {
	if w == nil {
		return nil
	}
	w.mu.Lock()
	if !w.closed {
		w.closed = true
		close(w.closing)
	}
	w.mu.Unlock()
	<-w.done
	return w.err // nothing changes it any more
}

// add appends a record, of which rest writes all that follows the first key.
func (w *Writer) add(kind Kind, rest func(line) line) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed || w.err != nil {
		return
	}
	l := rest(begin(w.backlog, kind)).end()
	if len(l) > maxBacklog {
		w.err = errBehind
		l = append(begin(w.backlog, stopped), `"the disk could not keep up"`...).end()
	}
	w.backlog = l
	select {
	case w.pending <- struct{}{}:
	default:
	}
}

func (w *Writer) drain(dst io.Writer) {
	defer close(w.done)
	var batch []byte
	for last := false; !last; {
		select {
		case <-w.pending:
		case <-w.closing:
		}
		w.mu.Lock()
		batch, w.backlog, last = w.backlog, batch[:0], w.closed
		w.mu.Unlock()
		if err := writeAll(dst, batch); err != nil {
			w.mu.Lock()
			w.backlog, w.err = nil, fmt.Errorf("the trace ends early: %w", err)
			w.mu.Unlock()
			return
		}
		select {
		case <-time.After(writePause):
		case <-w.closing:
		}
	}
}

func writeAll(dst io.Writer, p []byte) error {
	if len(p) == 0 {
		return nil
	}
	n, err := dst.Write(p)
	if err == nil && n < len(p) {
		return io.ErrShortWrite
	}
	return err
}
