package stats

import (
	"math"
	"math/bits"
	"time"
)

// KernelCache is the account of the kernel compiler.
type KernelCache struct {
	Bytes Ledger // of the compiled code and the loaded modules that it holds

	Hits             Counter // requests served from memory
	PersistentHits   Counter // requests served from the cache folder
	Misses           Counter // compilations
	PersistentErrors Counter // artifacts that were damaged, rejected, unreadable or unwritable
	Evictions        Counter
	Entries          Gauge
}

// Launch describes one launch of a kernel.
//
// A thread slot is one launched thread, with room for ElementsPerThread
// elements. The slots beyond the fewest that could hold Elements are wasted.
type Launch struct {
	Blocks, Threads   int64 // Threads is for each block
	ElementsPerThread int64 // 1 if not positive
	Elements          int64
	ParameterBytes    int64

	// Occupancy is the share of a multiprocessor's threads that the kernel can
	// keep resident. Outside (0, 1] it counts as unmeasured.
	Occupancy float64
}

// million is the unit of occupancies, which are summed as integers.
const million = 1e6

type launches struct {
	count, parameterBytes, elements             Counter
	slots, slotsWasted, slotOverflows           Counter
	occupancy, occupancyKnown, occupancyUnknown Counter
}

// Launch records a launch.
func (c *Counters) Launch(l Launch) {
	k := &c.launches
	k.count.Inc()
	k.parameterBytes.Add(l.ParameterBytes)
	k.elements.Add(l.Elements)

	if high, slots := bits.Mul64(uint64(max(l.Blocks, 0)), uint64(max(l.Threads, 0))); high != 0 || slots > math.MaxInt64 {
		k.slotOverflows.Inc()
	} else {
		var needed int64
		if l.Elements > 0 {
			needed = (l.Elements-1)/max(l.ElementsPerThread, 1) + 1
		}
		k.slots.Add(int64(slots))
		k.slotsWasted.Add(int64(slots) - needed)
	}

	if l.Occupancy > 0 && l.Occupancy <= 1 {
		k.occupancyKnown.Inc()
		k.occupancy.Add(int64(math.Round(l.Occupancy * million)))
	} else {
		k.occupancyUnknown.Inc()
	}
}

type dispatches struct {
	count, deviceMissing        Counter
	wall, enqueue, wait, device stopwatch
	deviceMax                   Gauge // in nanoseconds, since the last Reset
}

// Dispatch records the times of one piece of device work: wall from the start
// of queuing it until it was seen complete, of which the host spent enqueue in
// queuing and wait in waiting, and device between its events. Unless measured
// is set and device is not negative, the device time is counted as missing.
func (c *Counters) Dispatch(wall, enqueue, wait, device time.Duration, measured bool) {
	d := &c.dispatches
	d.count.Inc()
	d.wall.ns.Add(int64(wall))
	d.enqueue.ns.Add(int64(enqueue))
	d.wait.ns.Add(int64(wait))
	if !measured || device < 0 {
		d.deviceMissing.Inc()
		return
	}
	d.device.ns.Add(int64(device))
	d.deviceMax.raise(int64(device))
}
