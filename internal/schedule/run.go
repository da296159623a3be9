package schedule

import (
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// runner is where the steps have got to.
//
// A stretch is the steps from one Join to the next. Its copies run on a stream of ours, forked from the
// caller's and joined to it again. So between stretches all lies in the order of the caller's stream, and no
// event of one is waited for in another: each can be a graph. A pass takes nothing over from the last,
// so step 0 is always in turn.
type runner struct {
	graphs  vram.Graphs
	copies  *vram.Stream
	fork    vram.Event
	joined  vram.Event   // the end of the latest stretch that was not captured
	arrived []vram.Event // of each move
	last    *vram.Fence  // of a schedule that yields: the end of its latest pass

	next   int          // the step whose turn it is, or noTurn
	cuts   map[int]bool // where graphs end, so that a replay may have led there
	faults uint64       // that the caller has been told of

	// Of the present stretch, or else the latest.
	open    bool
	stream  vram.StreamID
	capture uint64
	from    int
	fresh   int // the first move that it has issued itself
	issued  int
	forked  bool
}

// noTurn follows a failure, after which only step 0 can come.
const noTurn = -1

func (r *runner) start(s *Schedule) (err error) {
	r.graphs, r.cuts = s.port.Graphs(), map[int]bool{}
	if r.copies, err = vram.NewStream(s.port.Device.Device, s.port.Counters); err != nil {
		return err
	}
	r.arrived = make([]vram.Event, 0, len(s.moves)+2)
	for range cap(r.arrived) {
		event, err := s.port.NewEvent(false)
		if err != nil {
			return err
		}
		r.arrived = append(r.arrived, event)
	}
	r.fork, r.joined = r.arrived[len(s.moves)], r.arrived[len(s.moves)+1]
	return nil
}

// Step makes a step's group valid for the work that is queued on stream from now until the next Step.
func (s *Schedule) Step(stream vram.StreamID, i int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.runner
	if err := s.admit(stream, i); err != nil {
		return err
	}
	r.next = noTurn
	if err := s.take(&s.steps[i]); err != nil {
		return fmt.Errorf("step %d, %s: %w", i, errs.Quote(s.steps[i].Name), err)
	}
	if r.next = i + 1; r.capture == 0 {
		s.count(i, 1)
	}
	return nil
}

// admit checks that it is a step's turn, and begins a stretch if none is open.
func (s *Schedule) admit(stream vram.StreamID, i int) error {
	r := &s.runner
	if err := s.usable(); err != nil {
		return err
	}
	switch {
	case s.asleep:
		return fmt.Errorf("%w: the schedule is asleep; wake it first", errs.ErrArgument)
	case i < 0 || i >= len(s.steps):
		return fmt.Errorf("%w: the schedule has %d steps, numbered from 0, and no step %d", errs.ErrArgument, len(s.steps), i)
	case s.log != nil && s.log.Faults() > r.faults:
		r.faults = s.log.Faults()
		return fmt.Errorf("%w: a graph was replayed out of turn, and that pass read wrong weights; replay them in order, from the one with step 0", errs.ErrArgument)
	}
	capture, err := r.graphs.Capture(stream)
	if err != nil {
		return err
	}
	if capture != 0 && s.Yields {
		return fmt.Errorf("%w: a schedule that yields cannot be captured, since its memory may go at any time", errs.ErrArgument)
	}
	same := stream == r.stream && capture == r.capture
	switch {
	case i == 0:
		return s.begin(stream, capture, i)
	case r.open && !same:
		return fmt.Errorf("%w: step %d is on another stream, or in another capture, than the step before it; call Join in between", errs.ErrArgument, i)
	case r.open && i == r.next:
		return nil
	case !r.open && (i == r.next || capture != 0 || r.cuts[i]): // the device checks what replays have done
		return s.begin(stream, capture, i)
	case r.next == noTurn || r.next == len(s.steps):
		return fmt.Errorf("%w: step %d is out of turn; begin a pass with step 0", errs.ErrArgument, i)
	}
	return fmt.Errorf("%w: step %d, %s, is out of turn; take step %d, %s, or begin again with step 0",
		errs.ErrArgument, i, errs.Quote(s.steps[i].Name), r.next, errs.Quote(s.steps[r.next].Name))
}

// begin orders a new stretch after the last, which may have been abandoned.
func (s *Schedule) begin(stream vram.StreamID, capture uint64, from int) (err error) {
	r := &s.runner
	if s.Yields {
		if err := s.reservation.Resume(); err != nil {
			return err
		}
	}
	same := stream == r.stream && capture == r.capture
	switch {
	case r.open && same: // its copies are ahead of the new ones
	case r.open && r.capture == 0 && capture == 0: // its stream may have gone
		err = r.graphs.Drain()
	case r.open && r.capture == 0:
		err = r.copies.Sync()
	case !r.open && !same && capture == 0:
		err = r.graphs.Follow(stream, r.joined)
	}
	if err != nil {
		if s.Yields && !r.open {
			s.reservation.Leave(nil)
		}
		return err
	}
	r.forked = r.forked && r.open && same
	r.open, r.stream, r.capture, r.from, r.fresh = true, stream, capture, from, 0
	if from > 0 {
		r.fresh = s.steps[from-1].issued
	}
	r.issued = r.fresh
	return nil
}

// take queues a step's work, and the copies that it makes room for.
func (s *Schedule) take(st *step) error {
	r := &s.runner
	if err := s.issue(st.first); err != nil {
		return err
	}
	for n := st.first; n < st.end; n++ {
		if n >= r.fresh {
			if err := r.graphs.Follow(r.stream, r.arrived[n]); err != nil {
				return err
			}
		}
		if m := &s.moves[n]; st.Residence == prefetch.StreamedPacked {
			if err := s.decode(st, m.to, m.parcel); err != nil {
				return err
			}
			if err := s.issue(n + 1); err != nil {
				return err
			}
		}
	}
	if st.Residence == prefetch.KeptPacked {
		for _, parcel := range st.piece.Parcels {
			if err := s.decode(st, st.packed+vram.Ptr(parcel.Off), parcel); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Schedule) decode(st *step, at vram.Ptr, p pack.Parcel) error {
	return s.port.Decoder().Decode(s.runner.stream, st.Base, at, p.Len, p.Pieces, st.rawBytes(p))
}

// issue queues the moves that may begin once the caller's stream is done with so many.
func (s *Schedule) issue(done int) error {
	r, copies := &s.runner, s.runner.copies.ID()
	for first := r.issued; r.issued < len(s.moves) && s.moves[r.issued].after <= done; r.issued++ {
		if r.issued == first {
			if err := r.order(r.stream, copies); err != nil {
				return err
			}
			r.forked = true
		}
		m := &s.moves[r.issued]
		if err := s.port.Device.Upload(copies, m.to, m.from); err != nil {
			return err
		}
		if err := r.graphs.Mark(r.arrived[r.issued], copies); err != nil {
			return err
		}
	}
	return nil
}

// order holds up later work on one stream until that queued on the first has ended.
func (r *runner) order(first, then vram.StreamID) error {
	if err := r.graphs.Mark(r.fork, first); err != nil {
		return err
	}
	return r.graphs.Follow(then, r.fork)
}

// Join ends a stretch: the stream of its steps waits for the copies under way. With none open it does nothing.
func (s *Schedule) Join() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := &s.runner
	if !r.open || s.closed {
		return nil
	}
	if capture, err := r.graphs.Capture(r.stream); err != nil && !errors.Is(err, vram.ErrLost) {
		return err
	} else if capture != r.capture && r.capture == 0 {
		return fmt.Errorf("%w: the stream has begun a capture since the last step; call Join before that", errs.ErrArgument)
	} else if err != nil || capture != r.capture { // nothing of it will ever run
		r.open, r.next = false, noTurn
		s.leave()
		return nil
	}
	if err := s.join(); err != nil {
		return err
	}
	r.open = false
	s.leave()
	return nil
}

func (s *Schedule) join() (err error) {
	r := &s.runner
	if r.forked {
		if err := r.order(r.copies.ID(), r.stream); err != nil {
			return err
		}
		r.forked = false
	}
	if s.log != nil && r.next != noTurn {
		if err := s.log.Note(r.stream, r.from, r.next, r.capture != 0); err != nil {
			return err
		}
	}
	r.from = r.next // should Join be tried again
	if r.capture != 0 {
		r.cuts[r.next] = true
		return nil
	}
	if err := r.graphs.Mark(r.joined, r.stream); err != nil || !s.Yields {
		return err
	}
	if err := r.graphs.Follow(r.copies.ID(), r.joined); err != nil {
		return err
	}
	last, err := r.copies.Fence()
	if err == nil {
		r.last = last
	}
	return err
}

// leave ends the pass of a schedule that yields.
func (s *Schedule) leave() {
	if s.Yields {
		s.runner.next = noTurn
		s.reservation.Leave(s.runner.last)
	}
}

// close waits until the device is done with the schedule, and frees the events and the stream.
func (r *runner) close(s *Schedule) (err error) {
	if r.copies == nil {
		return nil
	}
	if s.Yields && !r.open {
		err = r.copies.Sync()
	} else {
		err = r.graphs.Drain()
	}
	if err != nil && !errors.Is(err, vram.ErrLost) {
		return err
	}
	for err = r.copies.Close(); len(r.arrived) > 0; r.arrived = r.arrived[1:] {
		err = errors.Join(err, s.port.DestroyEvent(r.arrived[0]))
	}
	r.copies, r.open, s.closed = nil, false, true
	return err
}
