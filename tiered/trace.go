package tiered

import (
	"fmt"
	"io"

	"github.com/tierstore/tierstore/internal/trace"
)

// Record starts writing a trace of the store's use to w, for `tierctl simulate`.
// It goes on until stop is called or the store closes; either reports whether the
// trace is whole. A slow or failing w ends the trace, and never holds up the store.
// A store records one trace at a time.
func (s *Store) Record(w io.Writer) (stop func() error, err error) {
	return s.placer.record(w)
}

func (s local) record(w io.Writer) (stop func() error, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.closed:
		return nil, errStoreClosed
	case s.trace.w != nil:
		return nil, fmt.Errorf("%w: the store is recording a trace already; stop that one first", ErrBusy)
	}
	writer := trace.NewWriter(w)
	s.trace = recorder{w: writer, since: s.grants}
	for _, m := range s.models {
		if !m.unloaded {
			s.trace.loaded(m)
		}
	}
	return func() error { return s.stopRecording(writer) }, nil
}

// stopRecording closes the given trace or, if that is nil, the current one.
func (s *Store) stopRecording(w *trace.Writer) error {
	s.mu.Lock()
	if w == nil || w == s.trace.w {
		w, s.trace = s.trace.w, recorder{}
	}
	s.mu.Unlock()
	if w == nil {
		return nil
	}
	return w.Close()
}

// recorder writes the trace, if there is one. It is guarded by Store.mu.
type recorder struct {
	w     *trace.Writer
	since uint64 // leases of earlier grants are not in the trace
}

func (r *recorder) loaded(m *Model) {
	if r.w == nil {
		return
	}
	var pinned []string
	for i := range m.groups {
		g := &m.groups[i]
		if r.w.Group(m.name, g.Name, g.Bytes(), g.Expert); g.pinned {
			pinned = append(pinned, g.Name)
		}
	}
	if m.priority != 0 {
		r.w.Priority(m.name, m.priority)
	}
	if len(pinned) > 0 {
		r.w.Pin(m.name, pinned)
	}
}

func (r *recorder) acquired(l *Lease) {
	if r.w != nil && l.consumer.stream != nil {
		r.w.Acquire(l.consumer.id, l.id, l.model.name, namesOf(l.groups))
	}
}

func (r *recorder) released(l *Lease) {
	if r.w != nil && l.consumer.stream != nil && l.id > r.since {
		r.w.Release(l.id)
	}
}

// note writes a record that is too rare for its cost to matter.
func (r *recorder) note(write func(*trace.Writer)) {
	if r.w != nil {
		write(r.w)
	}
}
