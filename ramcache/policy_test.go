package ramcache

import (
	"math/rand/v2"
	"runtime"
	"testing"
)

func TestHitRate(t *testing.T) {
	const capacity, accesses = 100, 20_000
	zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 2)), 1.1, 1, 10*capacity-1)
	cycle := func(i int) Key { return Key(i % (2 * capacity)) }
	for name, c := range map[string]struct {
		key     func(i int) Key
		held    int // pages referenced outside ristretto, over the capacity
		atLeast float64
	}{
		"a cycle of twice the capacity": {cycle, 0, 0.49},
		"that cycle beside references":  {cycle, capacity, 0.49},
		// The best fixed choice hits 0.77.
		"skewed":             {func(int) Key { return Key(zipf.Uint64()) }, 0, 0.65},
		"hot keys in a scan": {func(i int) Key { return Key(i%2*(i+1000) + (1-i%2)*(i%160)) }, 0, 0.45},
		// All hit, but for the race detector: its sync.Pool loses most of ristretto's counts.
		"a new working set": {func(i int) Key { return Key(i%90 + min(i/5000, 1)*1000) }, 0, 0.5},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, pages(capacity+c.held))
			if c.held > 0 {
				defer f.Take(1<<40, pages(c.held)).Release()
			}
			hits := 0
			for i := range accesses {
				if f.access(c.key(i), 1) && i >= accesses/2 {
					hits++
				}
				runtime.Gosched() // ristretto drops the accesses that it gets no time to count
			}
			rate := float64(hits) / (accesses / 2)
			if t.Logf("hit rate %.3f", rate); rate < c.atLeast {
				t.Errorf("want at least %.2f", c.atLeast)
			}
		})
	}
}
