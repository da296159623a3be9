package stats

import "time"

// Snapshot is a store's figures over a window of time, as a plain, comparable
// value. docs/reference/metrics.md says what each field means. Counts and times cover the
// window; gauges are as they stood at its end.
type Snapshot struct {
	Device  string        `json:"device"`
	Elapsed time.Duration `json:"-"` // the window's length; elapsed_secs in JSON

	Health      Health `json:"device_health"`
	HealthCause string `json:"device_health_cause"` // the first; empty while healthy

	VRAMHits     uint64 `json:"vram_hits"`
	RAMHits      uint64 `json:"ram_hits"`
	NVMeHits     uint64 `json:"nvme_hits"`
	LayersLoaded uint64 `json:"layers_loaded"`

	BytesUploaded     uint64        `json:"bytes_uploaded"`
	BytesDownloaded   uint64        `json:"bytes_downloaded"`
	UploadOps         uint64        `json:"upload_ops"`
	DownloadOps       uint64        `json:"download_ops"`
	UploadTime        time.Duration `json:"vram_upload_time_ns"`
	UploadsUnmeasured uint64        `json:"uploads_unmeasured"`

	NVMeBytes         uint64        `json:"nvme_bytes"` // the sum of the next three
	NVMeMappedBytes   uint64        `json:"nvme_mapped_bytes"`
	NVMeDirectBytes   uint64        `json:"nvme_direct_bytes"`
	NVMeBufferedBytes uint64        `json:"nvme_buffered_bytes"`
	NVMeLoads         uint64        `json:"nvme_loads"`
	NVMeTime          time.Duration `json:"nvme_load_time_ns"`
	DirectFallbacks   uint64        `json:"direct_fallbacks"`

	OriginBytes    uint64        `json:"origin_bytes"`
	OriginRequests uint64        `json:"origin_requests"`
	OriginRetries  uint64        `json:"origin_retries"`
	OriginErrors   uint64        `json:"origin_errors"`
	OriginTime     time.Duration `json:"origin_time_ns"`

	VRAMEvictions    uint64 `json:"vram_evictions"`
	RAMEvictions     uint64 `json:"ram_evictions"`
	VRAMBytesEvicted uint64 `json:"vram_bytes_evicted"`
	RAMBytesEvicted  uint64 `json:"ram_bytes_evicted"`

	PrefetchRequests    uint64 `json:"prefetch_requests"`
	PrefetchHits        uint64 `json:"prefetch_hits"`
	PrefetchLate        uint64 `json:"prefetch_late"`
	PrefetchWastedBytes uint64 `json:"prefetch_wasted_bytes"`

	VRAMStallTime    time.Duration `json:"vram_stall_time_ns"`
	RAMStallTime     time.Duration `json:"ram_stall_time_ns"`
	NVMeStallTime    time.Duration `json:"nvme_stall_time_ns"`
	StallsUnmeasured uint64        `json:"stalls_unmeasured"`

	VRAMBudget   int64 `json:"vram_budget_bytes"`
	VRAMUsed     int64 `json:"vram_used_bytes"`
	VRAMLeased   int64 `json:"vram_leased_bytes"`
	VRAMPinned   int64 `json:"vram_pinned_bytes"`
	VRAMReserved int64 `json:"vram_reserved_bytes"`
	VRAMPeak     int64 `json:"vram_peak_bytes"`
	RAMBudget    int64 `json:"ram_budget_bytes"`
	RAMUsed      int64 `json:"ram_used_bytes"`
	RAMLeased    int64 `json:"ram_leased_bytes"`
	RAMPinned    int64 `json:"ram_pinned_bytes"`
	RAMReserved  int64 `json:"ram_reserved_bytes"`
	RAMPeak      int64 `json:"ram_peak_bytes"`

	PoolHits                uint64 `json:"device_pool_hits"`
	PoolMisses              uint64 `json:"device_pool_misses"`
	ResidentBytesRequested  uint64 `json:"resident_bytes_requested"`
	TransientBytesRequested uint64 `json:"transient_bytes_requested"`
	SyncPoints              uint64 `json:"sync_points"`
	PinFailures             uint64 `json:"pin_failures"`
	FallbackDispatches      uint64 `json:"fallback_dispatches"`
	CounterOverflows        uint64 `json:"counter_overflows"` // additions that a counter had no room for

	FailedCalls     uint64 `json:"device_failed_calls"`
	EnterFailures   uint64 `json:"device_enter_failures"`
	RestoreFailures uint64 `json:"device_restore_failures"`

	ScheduledBytes  int64  `json:"scheduled_bytes"`
	ScheduleUploads uint64 `json:"schedule_bytes_uploaded"`
	SchedulePasses  uint64 `json:"schedule_passes"`
	GraphLaunches   uint64 `json:"graph_launches"`
	GraphChunks     uint64 `json:"graph_chunks_replayed"`
	GraphsOutOfTurn uint64 `json:"graphs_out_of_turn"`

	ExpertHits        uint64 `json:"expert_hits"`
	ExpertMisses      uint64 `json:"expert_misses"`
	ChoicesOutOfRange uint64 `json:"expert_choices_out_of_range"`

	KernelLaunches       uint64 `json:"kernel_launches"`
	KernelParameterBytes uint64 `json:"kernel_parameter_bytes"`
	ElementsLaunched     uint64 `json:"elements_launched"`
	ThreadSlotsScheduled uint64 `json:"thread_slots_scheduled"`
	ThreadSlotsWasted    uint64 `json:"thread_slots_wasted"`
	ThreadSlotOverflows  uint64 `json:"thread_slot_overflows"`
	OccupancySumPPM      uint64 `json:"occupancy_sum_ppm"`
	OccupancyMeasured    uint64 `json:"occupancy_measured_launches"`
	OccupancyUnmeasured  uint64 `json:"occupancy_unmeasured_launches"`

	TimedDispatches           uint64        `json:"timed_dispatches"`
	DispatchWallTime          time.Duration `json:"dispatch_wall_time_ns"`
	DispatchEnqueueTime       time.Duration `json:"dispatch_enqueue_time_ns"`
	DispatchWaitTime          time.Duration `json:"dispatch_wait_time_ns"`
	DispatchDeviceTime        time.Duration `json:"dispatch_device_time_ns"`
	DispatchDeviceTimeMax     time.Duration `json:"dispatch_device_time_max_ns"`
	DispatchDeviceTimeMissing uint64        `json:"dispatch_device_time_missing"`

	KernelCacheHits             uint64 `json:"kernel_cache_hits"`
	KernelCachePersistentHits   uint64 `json:"kernel_cache_persistent_hits"`
	KernelCacheMisses           uint64 `json:"kernel_cache_misses"`
	KernelCachePersistentErrors uint64 `json:"kernel_cache_persistent_errors"`
	KernelCacheEvictions        uint64 `json:"kernel_cache_evictions"`
	KernelCacheEntries          int64  `json:"kernel_cache_entries"`
	KernelCacheBytes            int64  `json:"kernel_cache_bytes"`
}

// Sub returns what happened between earlier and s, two snapshots with no Reset
// between them. Gauges, peaks and health are those of s, and no count goes under zero.
func (s Snapshot) Sub(earlier Snapshot) Snapshot {
	before := earlier.figures()
	for i, f := range s.figures() {
		f.subtract(before[i].cell)
	}
	s.Elapsed = since(s.Elapsed, earlier.Elapsed)
	return s
}
