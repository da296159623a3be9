package tiered_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/growth/malloc"
)

// TestSoak keeps one store under TestModel's operations and faults, to show what grows with its age.
func TestSoak(t *testing.T) {
	if *soak == 0 {
		t.Skip("give it a duration with -soak")
	}
	malloc.ShareArenas()
	for _, c := range []config{
		{device: "sim", granule: 64 << 10, unit: smallUnit},
		{device: "cuda:0", granule: 2 << 20, unit: largeUnit},
	} {
		c.seed, c.pack, c.roomy, c.faulty = cmp.Or(*stressSeed, rand.Uint64N(1<<48)), true, true, true
		t.Run(c.device, func(t *testing.T) { soakOneStore(t, c) })
		c.connected = true
		t.Run(c.device+connected, func(t *testing.T) { soakOneStore(t, c) })
		c.twice, c.quota = true, true
		t.Run(c.device+connected+",twice,quota", func(t *testing.T) { soakOneStore(t, c) })
		c.connected, c.quota = false, false
		t.Run(c.device+",twice", func(t *testing.T) { soakOneStore(t, c) })
	}
}

func soakOneStore(t *testing.T, c config) {
	const stepsEach = 200
	var (
		total    tally
		quarters [4]footprint // the least of each: a leak raises the floor
	)
	w := newWorld(t, c, newShelf(t, c.unit), &total)
	for began := time.Now(); time.Since(began) < *soak && !t.Failed(); {
		least := &quarters[min(4*time.Since(began) / *soak, 3)]
		w.play(t, stepsEach, false)
		*least = least.min(w.measure(t))
	}
	w.play(t, 1, true)
	w.close(t)

	t.Logf("%v: %v", c, &total)
	for i, f := range quarters {
		t.Logf("quarter %d: %+v", i+1, f)
	}
	if early, late := quarters[1], quarters[3]; early == (footprint{}) || late == (footprint{}) {
		t.Error("too short to tell what grows; raise -soak")
	} else if late.exceeds(early) {
		t.Errorf("the process has grown from %+v to %+v", early, late)
	}
}

// footprint is what the process holds beyond the store's budgets.
type footprint struct{ heapKiB, residentKiB, goroutines, descriptors, mappings int }

func (w *world) measure(t *testing.T) footprint {
	var mem runtime.MemStats
	runtime.GC() // the second collection empties sync.Pools
	debug.FreeOSMemory()
	malloc.Trim()
	runtime.ReadMemStats(&mem)
	maps, err := os.ReadFile("/proc/self/maps")
	noError(t, err)
	statm, err := os.ReadFile("/proc/self/statm")
	noError(t, err)
	var size, resident, shared int
	_, err = fmt.Sscan(string(statm), &size, &resident, &shared)
	noError(t, err)
	budgeted := w.server.OwnRAM()
	if w.connected {
		for _, f := range w.fronts {
			budgeted += f.OwnRAM()
		}
	}
	return footprint{
		heapKiB:     int(mem.HeapAlloc >> 10),
		residentKiB: ((resident-shared)*os.Getpagesize() - int(budgeted)) >> 10,
		goroutines:  runtime.NumGoroutine(),
		descriptors: openDescriptors(t),
		mappings:    strings.Count(string(maps), "\n"),
	}
}

func (f footprint) min(g footprint) footprint {
	if f == (footprint{}) {
		return g
	}
	return footprint{
		min(f.heapKiB, g.heapKiB), min(f.residentKiB, g.residentKiB), min(f.goroutines, g.goroutines),
		min(f.descriptors, g.descriptors), min(f.mappings, g.mappings),
	}
}

// exceeds leaves slack for what depends on which models happen to be loaded.
func (f footprint) exceeds(g footprint) bool {
	return f.heapKiB > g.heapKiB+2<<10 || f.residentKiB > g.residentKiB+16<<10 || f.goroutines > g.goroutines+16 ||
		f.descriptors > g.descriptors+8 || f.mappings > g.mappings+256
}
