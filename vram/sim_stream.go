package vram

import (
	"cmp"
	"fmt"
	"runtime/debug"
	"time"
)

// simStream runs its queue on a goroutine that lives while there is work.
// Steps are timed on the stream's own clock and not by when the goroutine
// wakes, so that oversleeping does not add up over a long queue.
type simStream struct {
	queue   []simStep
	clock   time.Time
	capture *simBranch // while its work goes into a graph
}

type simStep struct {
	queued time.Time
	run    func(start time.Time) (end time.Time)
}

// simMark is one record of an event.
type simMark struct {
	fired chan struct{}
	at    time.Time
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// push queues run on a stream. The caller holds s.mu.
func (s *sim) push(id StreamID, run func(start time.Time) time.Time) error {
	stream := s.streams[id]
	if stream == nil {
		return fmt.Errorf("no stream %#x; use 0 or one from NewStream", uintptr(id))
	}
	if stream.capture != nil {
		stream.capture.add(simNode{run: run})
	} else {
		s.enqueue(stream, run)
	}
	return nil
}

func (s *sim) enqueue(stream *simStream, run func(start time.Time) time.Time) {
	stream.queue = append(stream.queue, simStep{time.Now(), run})
	if !s.busy[stream] {
		s.busy[stream] = true
		s.running.Go(func() { s.drain(stream) })
	}
}

func (s *sim) drain(stream *simStream) {
	debug.SetPanicOnFault(true)
	for {
		s.mu.Lock()
		steps := stream.queue
		if stream.queue = nil; len(steps) == 0 {
			delete(s.busy, stream)
		}
		s.mu.Unlock()
		if len(steps) == 0 {
			return
		}
		for _, step := range steps {
			stream.clock = step.run(later(stream.clock, step.queued))
		}
	}
}

// work runs at the given time, as late as real work could, and returns when it ended.
func (s *sim) work(start, due time.Time, do func() error) (end time.Time) {
	s.sleepUntil(due)
	s.touching.RLock()
	defer s.touching.RUnlock()
	if s.health.Lost() != nil {
		return start
	}
	began := time.Now()
	var err error
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("an illegal address: %v", fault)
		}
		if err != nil {
			s.mu.Lock()
			s.crash = cmp.Or(s.crash, s.health.Lose(fmt.Errorf("queued work failed: %w", err)))
			s.mu.Unlock()
		}
		end = later(due, start.Add(time.Since(began)))
	}()
	err = do()
	return due
}

// sleepUntil ends early if the device is lost.
func (s *sim) sleepUntil(due time.Time) {
	if left := time.Until(due); left > 0 {
		select {
		case <-time.After(left):
		case <-s.Alive().Done():
		}
	}
}

func (s *sim) move(dst, src []byte, start, due time.Time) time.Time {
	return s.work(start, due, func() error {
		copy(dst, src)
		return nil
	})
}

func (s *sim) Call(id StreamID, kernel func() error) error {
	return s.call("Call", func() error {
		return s.push(id, func(start time.Time) time.Time { return s.work(start, start, kernel) })
	})
}

// overLink queues a copy that takes its turn on the link.
func (s *sim) overLink(id StreamID, dst, src []byte) error {
	return s.push(id, func(start time.Time) time.Time {
		due := start
		if s.opts.Link > 0 {
			s.mu.Lock()
			due = later(start, s.linkFree).Add(time.Duration(float64(len(src)) / s.opts.Link * float64(time.Second)))
			s.linkFree = due
			s.mu.Unlock()
		}
		return s.move(dst, src, start, due)
	})
}

func (s *sim) Upload(id StreamID, dst Ptr, src []byte) error {
	return s.call("Upload", func() error { return s.overLink(id, dst.Host(int64(len(src))), src) })
}

func (s *sim) Download(id StreamID, dst []byte, src Ptr) error {
	return s.call("Download", func() error { return s.overLink(id, dst, src.Host(int64(len(dst)))) })
}

func (s *sim) Compute(id StreamID, d time.Duration, dst, src Ptr, size int64) error {
	return s.call("Compute", func() error {
		return s.push(id, func(start time.Time) time.Time {
			return s.move(dst.Host(size), src.Host(size), start, start.Add(d))
		})
	})
}

func (s *sim) NewStream() (id StreamID, err error) {
	err = s.call("NewStream", func() error {
		s.lastID++
		id = StreamID(s.lastID)
		s.streams[id] = &simStream{}
		return nil
	})
	return id, err
}

func (s *sim) DestroyStream(id StreamID) error {
	return s.free("DestroyStream", func() error {
		if id == 0 || s.streams[id] == nil {
			return errInvalid
		}
		delete(s.streams, id)
		return nil
	})
}

// mark queues a mark on a stream. The caller holds s.mu.
func (s *sim) mark(id StreamID) (*simMark, error) {
	if s.capturing(id) {
		return nil, ErrCapturing
	}
	m := newMark()
	return m, s.push(id, m.fire)
}

func newMark() *simMark { return &simMark{fired: make(chan struct{})} }

func (m *simMark) fire(start time.Time) time.Time {
	m.at = start
	close(m.fired)
	return start
}

func (m *simMark) await(start time.Time) time.Time {
	<-m.fired
	return later(start, m.at)
}

func (s *sim) Sync(id StreamID) error {
	var m *simMark
	if err := s.call("Sync", func() (err error) { m, err = s.mark(id); return err }); err != nil {
		return err
	}
	<-m.fired
	return s.health.Lost()
}

func (s *sim) NewEvent(bool) (e Event, err error) {
	err = s.call("NewEvent", func() error {
		s.lastID++
		e = Event(s.lastID)
		s.events[e] = &simMark{fired: closedChannel, at: time.Now()}
		return nil
	})
	return e, err
}

// withEvent is call for a method that takes an event.
func (s *sim) withEvent(name string, e Event, do func(latest *simMark) error) error {
	return s.call(name, func() error {
		if s.events[e] == nil {
			return errInvalid
		}
		return do(s.events[e])
	})
}

func (s *sim) DestroyEvent(e Event) error {
	return s.free("DestroyEvent", func() error {
		if s.events[e] == nil {
			return errInvalid
		}
		delete(s.events, e)
		delete(s.captured, e)
		return nil
	})
}

func (s *sim) Record(e Event, id StreamID) error {
	return s.withEvent("Record", e, func(*simMark) error { return s.record(e, id) })
}

func (s *sim) record(e Event, id StreamID) error {
	m, err := s.mark(id)
	if err == nil {
		s.events[e] = m
		delete(s.captured, e)
	}
	return err
}

func (s *sim) Wait(id StreamID, e Event) error {
	return s.withEvent("Wait", e, func(m *simMark) error {
		if _, inGraph := s.captured[e]; inGraph || s.capturing(id) {
			return ErrCapturing
		}
		return s.push(id, m.await)
	})
}

func (s *sim) Await(e Event, patience time.Duration) (bool, error) {
	var m *simMark
	if err := s.withEvent("Await", e, func(latest *simMark) error { m = latest; return nil }); err != nil {
		return false, err
	}
	if patience > 0 {
		select {
		case <-m.fired:
		case <-time.After(patience):
		}
	}
	fired, err := isClosed(m.fired), s.health.Lost()
	return fired && err == nil, err
}

func (s *sim) Time(e Event) (at time.Duration, err error) {
	err = s.withEvent("Time", e, func(m *simMark) error {
		if !isClosed(m.fired) {
			return errInvalid
		}
		at = m.at.Sub(s.opened)
		return nil
	})
	return at, err
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
