package stats

import (
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func TestBusyCountsOverlapsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b Busy
		b.End() // unmatched
		for _, step := range []func(){b.Begin, b.Begin, b.End, b.End, b.Begin} {
			step()
			time.Sleep(time.Second)
		}
		equal(t, "with work under way", b.load(), 4*time.Second)
		b.End()
		time.Sleep(time.Second)
		equal(t, "at rest", b.load(), 4*time.Second)
	})
}

func TestSpansInAnyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var b Busy
		covered := map[int]bool{}
		for range rapid.IntRange(1, 50).Draw(t, "spans") {
			start := rapid.IntRange(-100, 200).Draw(t, "start")
			end := start + rapid.IntRange(0, 30).Draw(t, "length")
			b.Span(time.Duration(start), time.Duration(end))
			for i := start; i < end; i++ {
				covered[i] = true
			}
			if got := b.load(); int(got) != len(covered) {
				t.Fatalf("busy for %d, want %d", got, len(covered))
			}
		}
	})
}

func TestSpansThatCannotBePlaced(t *testing.T) {
	c := New(nil)
	for i := range time.Duration(maxSpans + 2) {
		c.UploadTime.Span(10*i, 10*i+1)
	}
	c.UploadTime.Span(0, 13) // only what follows 11 is sure to be new
	c.UploadTime.Span(99, 95)
	s := c.Snapshot()
	equal(t, "UploadTime", s.UploadTime, maxSpans+2+2)
	equal(t, "UploadsUnmeasured", s.UploadsUnmeasured, 2)
	equal(t, "spans held", len(c.UploadTime.spans), maxSpans)
}
