package engine

import (
	"fmt"
	"io"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/trace"
)

// Record implements [backend.Backend].
func (e *Engine) Record(w io.Writer) (stop func() error, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closed:
		return nil, errs.ErrStoreClosed
	case e.trace.w != nil:
		return nil, fmt.Errorf("%w: the store is recording a trace already; stop that one first", errs.ErrBusy)
	}
	e.oustAll(nil) // a trace is of leases
	writer := trace.NewWriter(w)
	e.trace = recorder{w: writer, since: e.grants}
	for _, p := range e.placements {
		if p.inUse() {
			e.trace.loaded(p)
		}
	}
	return func() error { return e.stopRecording(writer) }, nil
}

// stopRecording closes the given trace or, if that is nil, the current one.
func (e *Engine) stopRecording(w *trace.Writer) error {
	e.mu.Lock()
	if w == nil || w == e.trace.w {
		w, e.trace = e.trace.w, recorder{}
	}
	e.mu.Unlock()
	if w == nil {
		return nil
	}
	return w.Close()
}

// recorder writes the trace, if there is one. It is guarded by Engine.mu.
type recorder struct {
	w     *trace.Writer
	since uint64 // leases of earlier grants are not in the trace
}

func (r *recorder) loaded(p *Placement) {
	if r.w == nil {
		return
	}
	var pinned []string
	for i := range p.groups {
		g := &p.manifest.Groups[i]
		if r.w.Group(p.name, g.Name, g.Bytes(), g.Expert); p.groups[i].pinned() {
			pinned = append(pinned, g.Name)
		}
	}
	if p.priority != 0 {
		r.w.Priority(p.name, p.priority)
	}
	if len(pinned) > 0 {
		r.w.Pin(p.name, pinned)
	}
}

func (r *recorder) acquired(l *Lease) {
	if r.w != nil && l.consumer.stream != nil {
		r.w.Acquire(l.consumer.id, l.id, l.placement.name, l.names())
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
