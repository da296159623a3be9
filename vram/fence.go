package vram

import (
	"context"
	"slices"
	"sync/atomic"
	"time"
)

var closedChannel = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Fence is a point on a stream. It needs no freeing: its event goes back to
// the stream once it has fired, and the outcome stays here.
type Fence struct {
	stream  *Stream
	seq     uint64
	timed   bool
	retired atomic.Bool

	// Guarded by stream.mu until retired, and constant from then on.
	event       Event
	next        *Fence
	uploadBegan *Fence
	done        chan struct{}
	at          time.Duration
	measured    bool
	err         error
}

// Passed reports, without waiting, whether the work before f is known to have ended well.
func (f *Fence) Passed() bool {
	if !f.retired.Load() {
		f.stream.mu.Lock()
		defer f.stream.mu.Unlock()
		if !f.retired.Load() && !f.stream.poll(f) {
			return false
		}
	}
	return f.err == nil
}

// Done returns a channel that closes when f fires or the device fails.
func (f *Fence) Done() <-chan struct{} {
	s := f.stream
	s.mu.Lock()
	defer s.mu.Unlock()
	if f.retired.Load() {
		return closedChannel
	}
	if f.done == nil {
		f.done = make(chan struct{})
	}
	s.awaited = max(s.awaited, f.seq)
	if !s.watching {
		s.watching = true
		s.watcher.Go(s.watch)
	}
	return f.done
}

// Wait holds up the host until f fires, and counts that as a sync point.
func (f *Fence) Wait(ctx context.Context) error {
	if f.Passed() {
		return nil
	}
	f.stream.counters.SyncPoints.Inc()
	select {
	case <-f.Done():
		return f.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Time waits for a timed fence and returns when it fired, on the device's
// clock, or false if that could not be measured.
func (f *Fence) Time() (time.Duration, bool) {
	<-f.Done()
	return f.at, f.measured
}

// On reports whether f lies on s.
func (f *Fence) On(s *Stream) bool { return f.stream == s }

func (f *Fence) retire(err error) {
	s := f.stream
	if f.err = err; f.timed && err == nil {
		f.at, err = s.dev.Time(f.event)
		f.measured = err == nil
	}
	if began := f.uploadBegan; began != nil {
		f.uploadBegan = nil // or each batch of fences would keep the one before
		if f.measured && began.measured {
			s.counters.UploadTime.Span(began.at, f.at)
		} else {
			s.counters.UploadsUnmeasured.Inc()
		}
	}
	f.retired.Store(true)
	if f.done != nil {
		close(f.done)
	}
}

// Fences is the latest fence of each stream that may still touch some memory.
type Fences []*Fence

// With adds f, in place of an earlier fence of its stream.
func (set Fences) With(f *Fence) Fences {
	for i, old := range set {
		if old.stream == f.stream {
			if f.seq > old.seq {
				set[i] = f
			}
			return set
		}
	}
	return append(slices.DeleteFunc(set, func(old *Fence) bool { return old.retired.Load() && old.err == nil }), f)
}

// clearFor reports whether all that may still be pending lies on s, which may be nil.
func (set Fences) clearFor(s *Stream) bool {
	return !slices.ContainsFunc(set, func(f *Fence) bool { return f.stream != s && !f.Passed() })
}

// Wait holds up the host until all have fired.
func (set Fences) Wait(ctx context.Context) error {
	for _, f := range set {
		if err := f.Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}
