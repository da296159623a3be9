package ramcache

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
)

// call is a Scratch that may still be waiting.
type call struct {
	entry *Entry
	err   error
}

func (f fixture) startScratch(ctx context.Context, size int64) <-chan call {
	done := make(chan call, 1)
	go func() {
		e, err := f.Scratch(ctx, size)
		done <- call{e, err}
	}()
	synctest.Wait()
	return done
}

func TestScratchIsFirstComeFirstServed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, pages(4))
		held := f.hold(1, pages(2))
		large := f.startScratch(t.Context(), pages(4))
		small := f.startScratch(t.Context(), pages(1))
		if len(large)+len(small) > 0 || f.Take(2, 1) != nil || f.Offer(2, 1) != nil {
			t.Fatal("the first waiter was passed")
		}
		held.Release()
		first := <-large
		if synctest.Wait(); len(small) > 0 {
			t.Fatal("served over the budget")
		}
		f.wantLedger(pages(4), pages(4))
		first.entry.Release()
		(<-small).entry.Release()
	})
}

func TestScratchStopsWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, pages(4))
		defer f.hold(1, pages(2)).Release()

		ctx, cancel := context.WithCancel(t.Context())
		cancelled := f.startScratch(ctx, pages(4))
		behind := f.startScratch(t.Context(), pages(1))
		cancel()
		if err := (<-cancelled).err; !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled: %v", err)
		}
		(<-behind).entry.Release()

		fits := f.startScratch(t.Context(), pages(3))
		oversized := f.startScratch(t.Context(), pages(4))
		f.SetBudget(pages(3))
		if err := (<-oversized).err; err == nil || !strings.Contains(err.Error(), "raise the budget") {
			t.Errorf("after a cut: %v", err)
		}

		if f.Close() == nil {
			t.Error("Close missed a reference")
		}
		if err := (<-fits).err; !errors.Is(err, errClosed) {
			t.Errorf("after Close: %v", err)
		}
	})
}

func TestACancelledScratchGivesTheCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, cause := newFixture(t, pages(1)), errors.New("nobody wants it")
		defer f.hold(1, pages(1)).Release()
		ctx, cancel := context.WithCancelCause(t.Context())
		waiting := f.startScratch(ctx, 1)
		cancel(cause)
		during, after := (<-waiting).err, (<-f.startScratch(ctx, 1)).err
		if !errors.Is(during, cause) || !errors.Is(after, cause) {
			t.Errorf("got %v while waiting, and %v from the start", during, after)
		}
	})
}

func TestSteadyStreamingMakesNoSlowCall(t *testing.T) {
	f := newFixture(t, pages(12))
	for key := range Key(100) {
		a, b := f.stage(pages(3)), f.stage(pages(1))
		f.keep(key, pages(2))
		a.Release()
		b.Release()
	}
	if n := f.pin.callCount(); n != 6 {
		t.Errorf("%d calls to pin and unpin two staging buffers and four entries", n)
	}
}

func TestEvictedBuffersGoBeforeTheStagingRing(t *testing.T) {
	f := newFixture(t, pages(6))
	f.keep(1, pages(2))
	ring := f.stage(pages(4))
	f.bytes(ring)[0] = 9
	ring.Release()
	f.SetShare(0)
	defer f.hold(2, pages(1)).Release()
	ring = f.stage(pages(4))
	defer ring.Release()
	if f.bytes(ring)[0] != 9 {
		t.Error("the staging buffer was unmapped")
	}
}

func TestNewMemoryWaitsForASlowUnpin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, pages(4))
		f.pin.unpinGate = make(chan struct{})
		f.keep(1, pages(4))
		// The second entry displaces nothing itself, yet its room is not free either.
		first, second := f.Take(2, pages(1)), f.Take(3, pages(3))
		defer first.Release()
		defer second.Release()
		done := make(chan error)
		go func() {
			_, err := second.Bytes()
			done <- err
		}()
		if synctest.Wait(); f.pin.callCount() != 1 {
			t.Error("pinned new memory beside the old")
		}
		close(f.pin.unpinGate)
		must(t, <-done)
	})
}
