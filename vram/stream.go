package vram

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tierstore/tierstore/stats"
)

const (
	// sweepAfter is how many fences may be pending before a new one looks for fired events to reuse.
	sweepAfter = 64
	// fenceBatch is how many fences are allocated at a time.
	fenceBatch = 16
	// watchPatience bounds one wait for an event.
	watchPatience = 5 * time.Millisecond
	// awaitTries is how often in a row the device must fail before it is given up.
	awaitTries = 3
)

// Stream keeps the fences of one device stream, in order, and pools their
// events. While someone waits for a fence, one goroutine watches the oldest.
type Stream struct {
	dev      Device
	id       StreamID
	owned    bool
	counters *stats.Counters
	watcher  sync.WaitGroup

	mu         sync.Mutex
	head, tail *Fence // pending, oldest first
	pending    int
	recorded   uint64 // fences so far
	awaited    uint64 // the newest fence that someone waits for
	blank      []Fence
	watching   bool
	destroyed  bool
	spare      map[bool][]Event // by whether they are timed
}

// Attach tracks a stream that the caller owns.
func Attach(dev Device, id StreamID, c *stats.Counters) *Stream {
	return &Stream{dev: dev, id: id, counters: c, spare: map[bool][]Event{}}
}

// NewStream makes a stream, which Close destroys.
func NewStream(dev Device, c *stats.Counters) (*Stream, error) {
	id, err := dev.NewStream()
	if err != nil {
		return nil, err
	}
	s := Attach(dev, id, c)
	s.owned = true
	return s, nil
}

// ID returns the stream as the device knows it.
func (s *Stream) ID() StreamID { return s.id }

// Fence marks the end of the work queued so far.
func (s *Stream) Fence() (*Fence, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record(false)
}

// TimedFence is Fence for a mark whose time is wanted.
func (s *Stream) TimedFence() (*Fence, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record(true)
}

func (s *Stream) record(timed bool) (*Fence, error) {
	if s.pending >= sweepAfter && s.pending%sweepAfter == 0 && !s.poll(s.tail) {
		for s.poll(s.head) {
			continue
		}
	}
	if len(s.blank) == 0 {
		s.blank = make([]Fence, fenceBatch)
	}
	f := &s.blank[0]
	f.stream, f.seq, f.timed, s.blank = s, s.recorded+1, timed, s.blank[1:]
	if spare := s.spare[timed]; len(spare) > 0 {
		f.event, s.spare[timed] = spare[len(spare)-1], spare[:len(spare)-1]
	} else {
		var err error
		if f.event, err = s.dev.NewEvent(timed); err != nil {
			return nil, err
		}
	}
	if err := s.dev.Record(f.event, s.id); err != nil {
		s.spare[timed] = append(s.spare[timed], f.event)
		return nil, err
	}
	if s.head == nil {
		s.head = f
	} else {
		s.tail.next = f
	}
	s.tail = f
	s.recorded++
	s.pending++
	return f, nil
}

// Sync waits for all that is queued, even when no fence can be made.
func (s *Stream) Sync() error {
	s.counters.SyncPoints.Inc()
	return s.dev.Sync(s.id)
}

// After holds up later work on s until f has fired.
func (s *Stream) After(f *Fence) error {
	if f.stream == s {
		return nil
	}
	f.stream.mu.Lock() // keeps f's event from being reused meanwhile
	defer f.stream.mu.Unlock()
	if f.retired.Load() {
		return f.err
	}
	return s.dev.Wait(s.id, f.event)
}

// Timed queues work between two timed fences. After an error, none of it is left running.
func (s *Stream) Timed(queue func(StreamID) error) (began, end *Fence, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.timed(queue)
}

func (s *Stream) timed(queue func(StreamID) error) (began, end *Fence, err error) {
	if began, err = s.record(true); err != nil {
		return nil, nil, err
	}
	if err := queue(s.id); err != nil {
		return nil, nil, err
	}
	if end, err = s.record(true); err != nil {
		return nil, nil, errors.Join(err, s.Sync())
	}
	return began, end, nil
}

// Upload queues a copy to the device and returns its end.
// After an error, nothing is left that touches either memory.
func (s *Stream) Upload(dst Ptr, src []byte) (*Fence, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	queued := false
	began, end, err := s.timed(func(id StreamID) error {
		err := s.dev.Upload(id, dst, src)
		queued = err == nil
		return err
	})
	if queued {
		s.counters.BytesUploaded.Add(int64(len(src)))
		s.counters.UploadOps.Inc()
	}
	if err == nil {
		end.uploadBegan = began
	} else if queued {
		s.counters.UploadsUnmeasured.Inc()
	}
	return end, err
}

// Download is Upload the other way.
func (s *Stream) Download(dst []byte, src Ptr) (*Fence, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.dev.Download(s.id, dst, src); err != nil {
		return nil, err
	}
	s.counters.BytesDownloaded.Add(int64(len(dst)))
	s.counters.DownloadOps.Inc()
	end, err := s.record(false)
	if err != nil {
		return nil, errors.Join(err, s.Sync())
	}
	return end, nil
}

// poll asks the device whether f has fired, and if so retires it with all
// before it. The events belong to the watcher while there is one.
func (s *Stream) poll(f *Fence) bool {
	if f == nil || s.watching {
		return false
	}
	fired, _ := s.dev.Await(f.event, 0) // an error shows again to whoever waits
	if fired {
		s.retireThrough(f, nil)
	}
	return fired
}

func (s *Stream) watch() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for failures := 0; s.head != nil && s.head.seq <= s.awaited; {
		oldest := s.head
		s.mu.Unlock()
		fired, err := s.dev.Await(oldest.event, watchPatience)
		s.mu.Lock()
		if failures++; err == nil {
			failures = 0
		}
		if failures >= awaitTries { // no memory can safely be reused any more
			err = s.dev.monitor().Lose(fmt.Errorf("cannot tell whether queued work has ended: %w", err))
		}
		if fired || errors.Is(err, ErrLost) {
			s.retireThrough(oldest, err)
		}
	}
	s.watching = false
}

func (s *Stream) retireThrough(last *Fence, err error) {
	for s.head != nil && s.head.seq <= last.seq {
		f := s.head
		s.head, f.next = f.next, nil
		s.pending--
		f.retire(err)
		s.spare[f.timed] = append(s.spare[f.timed], f.event)
	}
}

// Close waits for the pending fences and frees the events, and the stream if NewStream made it.
func (s *Stream) Close() (err error) {
	s.mu.Lock()
	last := s.tail
	s.mu.Unlock()
	if last != nil {
		<-last.Done()
	}
	s.watcher.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, events := range s.spare {
		for _, e := range events {
			err = errors.Join(err, s.dev.DestroyEvent(e))
		}
	}
	clear(s.spare)
	if s.owned && !s.destroyed {
		s.destroyed = true
		err = errors.Join(err, s.dev.DestroyStream(s.id))
	}
	return err
}
