package stats

import (
	"slices"
	"time"
)

// stallBounds run from the wait for one small copy to that for a cold model.
var stallBounds = [...]time.Duration{
	10 * time.Microsecond, 30 * time.Microsecond, 100 * time.Microsecond, 300 * time.Microsecond,
	time.Millisecond, 3 * time.Millisecond, 10 * time.Millisecond, 30 * time.Millisecond,
	100 * time.Millisecond, 300 * time.Millisecond, time.Second, 3 * time.Second, 10 * time.Second,
}

// stalls is a histogram of the waits for one tier.
type stalls struct {
	stopwatch                               // their sum
	buckets   [len(stallBounds) + 1]Counter // the last has no bound
}

// Stall records that a consumer waited d for tier t, on the host or on its
// stream. A negative d or an unknown tier is counted as unmeasured.
func (c *Counters) Stall(t Tier, d time.Duration) {
	if d < 0 || !t.valid() {
		c.StallsUnmeasured.Inc()
		return
	}
	i, _ := slices.BinarySearch(stallBounds[:], d)
	c.stalls[t].buckets[i].Inc()
	c.stalls[t].ns.Add(int64(d))
}

// cumulative returns the number of waits in all, and up to each bound in seconds.
func (s *stalls) cumulative() (count uint64, upTo map[float64]uint64) {
	upTo = make(map[float64]uint64, len(stallBounds))
	for i, bound := range stallBounds {
		count = total(count, s.buckets[i].Load())
		upTo[bound.Seconds()] = count
	}
	return total(count, s.buckets[len(stallBounds)].Load()), upTo
}
