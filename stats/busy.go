package stats

import (
	"slices"
	"sync"
	"time"
)

// maxSpans is how many disjoint spans Busy remembers, and so how far out of
// order one may arrive and still be counted in full.
const maxSpans = 256

// Busy measures the time for which a resource had work, with overlaps counted
// once. Time it with Begin and End on the host's clock, or with Span on another;
// overlap between the two clocks cannot be seen. The zero value is ready to use.
type Busy struct {
	unmeasured *Counter // counts the spans that could not be placed; may be nil

	mu    sync.Mutex
	ns    Counter   // finished work
	depth int       // calls to Begin not yet ended
	since time.Time // when depth left zero

	spans   []span        // the latest, sorted and disjoint
	trimmed bool          // whether older ones have been forgotten
	horizon time.Duration // where the last forgotten span ended
}

type span struct{ start, end time.Duration }

// Begin marks the start of one piece of work.
func (b *Busy) Begin() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.depth == 0 {
		b.since = time.Now()
	}
	b.depth++
}

// End marks the end of one piece of work. Without a Begin it does nothing.
func (b *Busy) End() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.depth == 0 {
		return
	}
	b.depth--
	if b.depth == 0 {
		b.ns.Add(int64(time.Since(b.since)))
	}
}

// Span records work from start to end, both measured from one fixed origin such
// as a device event. Spans may arrive out of order. One that runs backwards, or
// reaches behind the latest 256 disjoint spans, is counted as unmeasured, and
// adds only the time that is sure to be new.
func (b *Busy) Span(start, end time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if end < start || b.trimmed && start < b.horizon {
		if b.unmeasured != nil {
			b.unmeasured.Inc()
		}
		start = max(start, b.horizon)
	}
	if start < end {
		b.merge(span{start, end})
	}
}

// merge joins s with the spans it touches, and counts the time they left open.
func (b *Busy) merge(s span) {
	hi := len(b.spans)
	for hi > 0 && b.spans[hi-1].start > s.end {
		hi--
	}
	lo := hi
	var counted time.Duration
	for lo > 0 && b.spans[lo-1].end >= s.start {
		lo--
		old := b.spans[lo]
		counted += old.end - old.start
		s = span{min(s.start, old.start), max(s.end, old.end)}
	}
	b.ns.Add(int64(s.end - s.start - counted))

	b.spans = slices.Replace(b.spans, lo, hi, s)
	if len(b.spans) > maxSpans {
		b.trimmed, b.horizon = true, b.spans[0].end
		b.spans = slices.Delete(b.spans, 0, 1)
	}
}

// load returns the busy time so far, including work that has not yet ended.
func (b *Busy) load() time.Duration {
	b.mu.Lock()
	defer b.mu.Unlock()
	ns := b.ns.Load()
	if b.depth > 0 {
		ns = total(ns, uint64(time.Since(b.since)))
	}
	return duration(ns)
}

func (b *Busy) nanoseconds() *Counter { return &b.ns }
