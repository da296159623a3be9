package stats

import (
	"math"
	"math/bits"
	"sync/atomic"
	"time"
)

// Counter is a count that only rises, and stops at the top of uint64. Moving it
// takes no lock and allocates nothing. The zero value is ready to use.
type Counter struct {
	n         atomic.Uint64
	saturated func() // told of each addition that did not fit; may be nil
}

// Add adds n. It ignores a negative n.
func (c *Counter) Add(n int64) {
	if n <= 0 {
		return
	}
	// A plain atomic add would show readers the wrapped value before it could
	// be put right.
	for {
		old := c.n.Load()
		sum, fits := add(old, uint64(n))
		if !c.n.CompareAndSwap(old, sum) {
			continue
		}
		if !fits && c.saturated != nil {
			c.saturated()
		}
		return
	}
}

// Inc adds one.
func (c *Counter) Inc() { c.Add(1) }

// Load returns the count over the counter's whole life, whatever was Reset.
func (c *Counter) Load() uint64 { return c.n.Load() }

// Gauge is a level that rises and falls. The zero value is ready to use.
type Gauge struct{ n atomic.Int64 }

// Add moves the level by n, which may be negative.
func (g *Gauge) Add(n int64) { g.n.Add(n) }

// Load returns the level.
func (g *Gauge) Load() int64 { return g.n.Load() }

// raise lifts the level to n, if it is lower.
func (g *Gauge) raise(n int64) {
	for old := g.n.Load(); old < n && !g.n.CompareAndSwap(old, n); {
		old = g.n.Load()
	}
}

// stopwatch is a sum of times.
type stopwatch struct{ ns Counter }

func (s *stopwatch) load() time.Duration   { return duration(s.ns.Load()) }
func (s *stopwatch) nanoseconds() *Counter { return &s.ns }

// add returns a+b, or the greatest uint64 if the sum does not fit.
func add(a, b uint64) (sum uint64, fits bool) {
	sum, carry := bits.Add64(a, b, 0)
	if carry != 0 {
		return math.MaxUint64, false
	}
	return sum, true
}

// total is the saturating sum of counts.
func total(counts ...uint64) (sum uint64) {
	for _, n := range counts {
		sum, _ = add(sum, n)
	}
	return sum
}

// duration converts a count of nanoseconds, saturating.
func duration(ns uint64) time.Duration { return time.Duration(min(ns, math.MaxInt64)) }
