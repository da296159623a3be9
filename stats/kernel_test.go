package stats

import (
	"math"
	"testing"
)

func TestLaunch(t *testing.T) {
	for name, test := range map[string]struct {
		launch Launch
		want   Snapshot
	}{
		"part of a slot is a slot": {
			Launch{Blocks: 2, Threads: 4, ElementsPerThread: 10, Elements: 51, ParameterBytes: 16, Occupancy: 0.5},
			Snapshot{KernelParameterBytes: 16, ElementsLaunched: 51, ThreadSlotsScheduled: 8, ThreadSlotsWasted: 2, OccupancySumPPM: 500000, OccupancyMeasured: 1},
		},
		"more elements than room": {
			Launch{Blocks: 1, Threads: 4, Elements: math.MaxInt64, Occupancy: math.NaN()},
			Snapshot{ElementsLaunched: math.MaxInt64, ThreadSlotsScheduled: 4, OccupancyUnmeasured: 1},
		},
		"overflow": {
			Launch{Blocks: 1 << 62, Threads: 2, Occupancy: 1.5},
			Snapshot{ThreadSlotOverflows: 1, OccupancyUnmeasured: 1},
		},
		"negative": {Launch{-1, -1, -1, -1, -1, -1}, Snapshot{OccupancyUnmeasured: 1}},
	} {
		c := New(nil)
		c.Launch(test.launch)
		got := c.Snapshot()
		test.want.Device, test.want.Health, test.want.Elapsed, test.want.KernelLaunches = got.Device, Healthy, got.Elapsed, 1
		equal(t, name, got, test.want)
	}
}

func TestDispatch(t *testing.T) {
	c := New(nil)
	c.Dispatch(100, 10, 1, 70, true)
	c.Dispatch(100, 10, 1, 30, true)
	c.Dispatch(100, 10, 1, 999, false)
	c.Dispatch(100, 10, 1, -1, true)
	got := c.Snapshot()
	equal(t, "snapshot", got, Snapshot{
		Device: "none", Health: Healthy, Elapsed: got.Elapsed, TimedDispatches: 4, DispatchWallTime: 400, DispatchEnqueueTime: 40,
		DispatchWaitTime: 4, DispatchDeviceTime: 100, DispatchDeviceTimeMax: 70, DispatchDeviceTimeMissing: 2,
	})
	equal(t, "mean", got.MeanDispatchDeviceTime(), 50)
	equal(t, "allocations", testing.AllocsPerRun(10, func() {
		c.Launch(Launch{Blocks: 1, Threads: 1})
		c.Dispatch(1, 1, 1, 1, true)
	}), 0)
}
