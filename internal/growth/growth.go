// Package growth measures, for tests and benchmarks, what work costs as its input grows.
package growth

import (
	"runtime"
	"syscall"
	"testing"
	"time"
)

// allocatedBy returns the bytes that the process allocates while do runs, freed or not.
func allocatedBy(do func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	do()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// Within fails the test if do allocates more than limit bytes.
func Within(t testing.TB, limit uint64, do func()) {
	t.Helper()
	if got := allocatedBy(do); got > limit {
		t.Errorf("allocated %d bytes, want at most %d", got, limit)
	}
}

// Tenfold reports the processor time and the allocations of work at size n and
// at 10n, and their ratios, which are 10 if the work is linear.
func Tenfold(b *testing.B, n int, prepare func(n int) (work func())) {
	works := [2]func(){prepare(n), prepare(10 * n)}
	var seconds, bytes [2]float64
	for b.Loop() {
		// Ten small runs against one large, so that both meet as many collections.
		for i, runs := range [2]int{10, 1} {
			runtime.GC()
			began := processorTime(b)
			allocated := allocatedBy(func() {
				for range runs {
					works[i]()
				}
			})
			seconds[i] += (processorTime(b) - began).Seconds() / float64(runs)
			bytes[i] += float64(allocated) / float64(runs)
		}
	}
	b.ReportMetric(0, "ns/op")
	for i, label := range [2]string{"1x", "10x"} {
		b.ReportMetric(seconds[i]*1e3/float64(b.N), "cpu-ms-"+label)
		b.ReportMetric(bytes[i]/1e6/float64(b.N), "MB-"+label)
	}
	b.ReportMetric(seconds[1]/seconds[0], "cpu-ratio")
	b.ReportMetric(bytes[1]/bytes[0], "MB-ratio")
}

// processorTime, unlike the clock, leaves out the time that other processes take.
func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
