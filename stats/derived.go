package stats

import (
	"log/slog"
	"math/big"
	"time"
)

// TotalAccesses returns the number of groups acquired.
func (s Snapshot) TotalAccesses() uint64 { return total(s.VRAMHits, s.RAMHits, s.NVMeHits) }

// VRAMHitRate returns the share of all accesses that VRAM served.
func (s Snapshot) VRAMHitRate() float64 { return ratio(s.VRAMHits, s.VRAMHits, s.RAMHits, s.NVMeHits) }

// RAMHitRate returns the share of VRAM misses that RAM served.
func (s Snapshot) RAMHitRate() float64 { return ratio(s.RAMHits, s.RAMHits, s.NVMeHits) }

// PrefetchEffectiveness returns prefetch hits over prefetch requests.
func (s Snapshot) PrefetchEffectiveness() float64 { return ratio(s.PrefetchHits, s.PrefetchRequests) }

// PrefetchUseRate returns the share of prefetch requests that were used, in time or late.
// It stays high when the link is the limit, where PrefetchEffectiveness falls to nothing.
func (s Snapshot) PrefetchUseRate() float64 {
	return quotient(exactSum(s.PrefetchHits, s.PrefetchLate), exactSum(s.PrefetchRequests))
}

// PoolHitRate returns the share of device allocations that the pool served.
func (s Snapshot) PoolHitRate() float64 { return ratio(s.PoolHits, s.PoolHits, s.PoolMisses) }

// MeanNVMeLoadTime returns the disk's busy time for each load.
func (s Snapshot) MeanNVMeLoadTime() time.Duration { return mean(s.NVMeTime, s.NVMeLoads) }

// MeanUploadTime returns the link's busy time for each upload that was timed.
func (s Snapshot) MeanUploadTime() time.Duration {
	return mean(s.UploadTime, since(s.UploadOps, s.UploadsUnmeasured))
}

// UploadGBps returns the link's bandwidth while it was busy, in 10^9 bytes a
// second. It leaves schedules out, and is too high if another upload could not be timed.
func (s Snapshot) UploadGBps() float64 {
	return gbps(since(s.BytesUploaded, s.ScheduleUploads), s.UploadTime)
}

// NVMeGBps returns the disk's bandwidth while it was busy, in 10^9 bytes a second.
func (s Snapshot) NVMeGBps() float64 { return gbps(s.NVMeBytes, s.NVMeTime) }

// ThreadSlotUtilization returns the share of thread slots that their launches' elements needed.
func (s Snapshot) ThreadSlotUtilization() float64 {
	return ratio(since(s.ThreadSlotsScheduled, s.ThreadSlotsWasted), s.ThreadSlotsScheduled)
}

// ThreadSlotWaste returns the share of thread slots that were wasted.
func (s Snapshot) ThreadSlotWaste() float64 {
	return ratio(s.ThreadSlotsWasted, s.ThreadSlotsScheduled)
}

// ElementsPerThreadSlot returns the elements launched for each thread. It is
// too high if ThreadSlotOverflows is not zero.
func (s Snapshot) ElementsPerThreadSlot() float64 {
	return ratio(s.ElementsLaunched, s.ThreadSlotsScheduled)
}

// MeanOccupancy returns the mean occupancy of the measured launches, from 0 to 1.
func (s Snapshot) MeanOccupancy() float64 {
	return ratio(s.OccupancySumPPM, s.OccupancyMeasured) / million
}

// MeanDispatchDeviceTime returns the device time of a dispatch whose events gave one.
func (s Snapshot) MeanDispatchDeviceTime() time.Duration {
	return mean(s.DispatchDeviceTime, since(s.TimedDispatches, s.DispatchDeviceTimeMissing))
}

// KernelCacheHitRate returns the share of requests for a kernel that memory or the cache folder served.
func (s Snapshot) KernelCacheHitRate() float64 {
	return ratio(total(s.KernelCacheHits, s.KernelCachePersistentHits), s.KernelCacheHits, s.KernelCachePersistentHits, s.KernelCacheMisses)
}

// derived returns the computed figures, under their names in JSON and logs.
func (s Snapshot) derived() []slog.Attr {
	return []slog.Attr{
		slog.Uint64("total_accesses", s.TotalAccesses()),
		slog.Float64("vram_hit_rate", s.VRAMHitRate()),
		slog.Float64("ram_hit_rate", s.RAMHitRate()),
		slog.Float64("prefetch_effectiveness", s.PrefetchEffectiveness()),
		slog.Float64("prefetch_use_rate", s.PrefetchUseRate()),
		slog.Float64("device_pool_hit_rate", s.PoolHitRate()),
		slog.Int64("mean_nvme_load_time_ns", s.MeanNVMeLoadTime().Nanoseconds()),
		slog.Int64("mean_upload_time_ns", s.MeanUploadTime().Nanoseconds()),
		slog.Float64("upload_gb_per_sec", s.UploadGBps()),
		slog.Float64("nvme_gb_per_sec", s.NVMeGBps()),
		slog.Float64("thread_slot_utilization", s.ThreadSlotUtilization()),
		slog.Float64("thread_slot_waste", s.ThreadSlotWaste()),
		slog.Float64("elements_per_thread_slot", s.ElementsPerThreadSlot()),
		slog.Float64("mean_occupancy", s.MeanOccupancy()),
		slog.Int64("mean_dispatch_device_time_ns", s.MeanDispatchDeviceTime().Nanoseconds()),
		slog.Float64("kernel_cache_hit_rate", s.KernelCacheHitRate()),
		slog.Float64("elapsed_secs", s.Elapsed.Seconds()),
	}
}

// ratio returns the float64 nearest to over/sum(under), or 0 if the sum is.
// The sum may pass the top of uint64, and so is taken in big integers.
func ratio(over uint64, under ...uint64) float64 { return quotient(exactSum(over), exactSum(under...)) }

func exactSum(counts ...uint64) *big.Int {
	all := new(big.Int)
	for _, n := range counts {
		all.Add(all, new(big.Int).SetUint64(n))
	}
	return all
}

func quotient(over, under *big.Int) float64 {
	if under.Sign() == 0 {
		return 0
	}
	f, _ := new(big.Rat).SetFrac(over, under).Float64()
	return f
}

// gbps needs no scaling: a byte a nanosecond is a GB a second.
func gbps(bytes uint64, busy time.Duration) float64 { return ratio(bytes, uint64(max(busy, 0))) }

func mean(d time.Duration, n uint64) time.Duration {
	if n == 0 {
		return 0
	}
	return time.Duration(uint64(max(d, 0)) / n)
}
