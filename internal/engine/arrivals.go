package engine

import (
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// arrival is a group that was still on its way when it was acquired.
type arrival struct {
	loads      []*load
	prefetched bool
	demanded   bool // some of it was not fetched until then
}

// count counts a group's acquire under the slowest tier that it waited for.
func (l *Lease) count(a arrival, tier stats.Tier) {
	e := l.consumer.engine
	l.placement.counters.Hit(tier, 1)
	switch {
	case a.prefetched && tier == e.topTier:
		e.counters.PrefetchHits.Inc()
	case a.prefetched:
		e.counters.PrefetchLate.Inc()
	}
}

// countArrivals counts hits and stalls. Whether a group was late depends on when the
// consumer's stream reached the acquire, which may be long after the host did.
func (l *Lease) countArrivals(reached *vram.Fence, hostWait time.Duration) {
	c, e, arrivals := l.consumer, l.consumer.engine, l.arrivals
	if e.topTier == stats.RAM { // the host is the stream
		for _, a := range arrivals {
			l.count(a, stats.NVMe)
		}
		e.counters.Stall(stats.NVMe, hostWait)
		return
	}
	counted := make(chan struct{})
	e.mu.Lock()
	before := c.accounted
	c.accounted = counted
	e.mu.Unlock()
	c.work.Go(func() {
		defer close(counted)
		l.countLateness(arrivals, reached)
		if before != nil {
			<-before
		}
	})
}

func (l *Lease) countLateness(arrivals []arrival, reached *vram.Fence) {
	counters := l.consumer.engine.counters
	reachedAt, measured := reached.Time()
	var stall time.Duration
	var stalledBy stats.Tier
	for _, a := range arrivals {
		tier := stats.VRAM
		for _, load := range a.loads {
			endedAt, ok := load.end.Time()
			measured = measured && ok
			if a.demanded || !measured || endedAt > reachedAt {
				tier = max(tier, load.from)
			}
			if endedAt-reachedAt > stall {
				stall, stalledBy = endedAt-reachedAt, load.from
			}
		}
		l.count(a, tier)
	}
	switch {
	case !measured:
		counters.StallsUnmeasured.Inc()
	case stall > 0:
		counters.Stall(stalledBy, stall)
	}
}
