package stats

// table ties each live figure in c to its field in s, to its name in JSON and
// logs, and to its series in Prometheus. Reading, subtracting, printing,
// exporting and reporting saturation all walk it, so a new figure takes only its
// two fields and a row here.
func table(c *Counters, s *Snapshot) []figure {
	var (
		hits      = metric{"hits_total", "Groups acquired, by the slowest tier they waited for."}
		nvmeBytes = metric{"nvme_read_bytes_total", "Bytes read from files, by method."}
		evictions = metric{"evictions_total", "Blocks evicted."}
		evicted   = metric{"evicted_bytes_total", "Bytes evicted."}
		budget    = metric{"budget_bytes", "The tier's budget."}
		used      = metric{"used_bytes", "Bytes charged to the budget."}
		leased    = metric{"leased_bytes", "Bytes held by leases."}
		pinned    = metric{"pinned_bytes", "Bytes exempt from eviction."}
		reserved  = metric{"reserved_bytes", "Used bytes that hold no weights: pools and staging."}
		switches  = metric{"device_context_failures_total", "Failures to enter the device's context, and to restore the caller's."}
		peak      = metric{"peak_bytes", "The most bytes used since the last reset."}
	)
	return []figure{
		{"vram_hits", count{&c.hits[VRAM], &s.VRAMHits}, hits.in(VRAM)},
		{"ram_hits", count{&c.hits[RAM], &s.RAMHits}, hits.in(RAM)},
		{"nvme_hits", count{&c.hits[NVMe], &s.NVMeHits}, hits.in(NVMe)},
		{"layers_loaded", count{&c.LayersLoaded, &s.LayersLoaded},
			only("layers_loaded_total", "Groups brought to the top tier, on demand or ahead.")},

		{"bytes_uploaded", count{&c.BytesUploaded, &s.BytesUploaded},
			only("uploaded_bytes_total", "Bytes copied to the device.")},
		{"bytes_downloaded", count{&c.BytesDownloaded, &s.BytesDownloaded},
			only("downloaded_bytes_total", "Bytes read back from the device.")},
		{"upload_ops", count{&c.UploadOps, &s.UploadOps},
			only("uploads_total", "Copies to the device.")},
		{"download_ops", count{&c.DownloadOps, &s.DownloadOps},
			only("downloads_total", "Copies from the device.")},
		{"vram_upload_time_ns", timer{&c.UploadTime, &s.UploadTime},
			only("upload_busy_seconds_total", "Time the link was busy with uploads, overlaps counted once.")},
		{"uploads_unmeasured", count{&c.UploadsUnmeasured, &s.UploadsUnmeasured},
			only("uploads_unmeasured_total", "Uploads that could not be timed.")},

		{"nvme_bytes", sum{&s.NVMeBytes}, series{}},
		{"nvme_mapped_bytes", count{&c.NVMeMappedBytes, &s.NVMeMappedBytes}, nvmeBytes.with("method", "mapped")},
		{"nvme_direct_bytes", count{&c.NVMeDirectBytes, &s.NVMeDirectBytes}, nvmeBytes.with("method", "direct")},
		{"nvme_buffered_bytes", count{&c.NVMeBufferedBytes, &s.NVMeBufferedBytes}, nvmeBytes.with("method", "buffered")},
		{"nvme_loads", count{&c.NVMeLoads, &s.NVMeLoads},
			only("nvme_loads_total", "Reads from files.")},
		{"nvme_load_time_ns", timer{&c.NVMeTime, &s.NVMeTime},
			only("nvme_busy_seconds_total", "Time spent reading files, overlaps counted once.")},
		{"direct_fallbacks", count{&c.DirectFallbacks, &s.DirectFallbacks},
			only("direct_fallbacks_total", "Files that refused direct I/O.")},

		{"origin_bytes", count{&c.OriginBytes, &s.OriginBytes},
			only("origin_read_bytes_total", "Bytes of files received from the hub or an object store.")},
		{"origin_requests", count{&c.OriginRequests, &s.OriginRequests},
			only("origin_requests_total", "Attempts at a listing or a range.")},
		{"origin_retries", count{&c.OriginRetries, &s.OriginRetries},
			only("origin_retries_total", "Attempts that repeated a failed one.")},
		{"origin_errors", count{&c.OriginErrors, &s.OriginErrors},
			only("origin_errors_total", "Failures of an origin that were not tried again.")},
		{"origin_time_ns", timer{&c.OriginTime, &s.OriginTime},
			only("origin_busy_seconds_total", "Time spent on requests to origins, overlaps counted once.")},

		{"vram_evictions", count{&c.VRAM.Evictions, &s.VRAMEvictions}, evictions.in(VRAM)},
		{"ram_evictions", count{&c.RAM.Evictions, &s.RAMEvictions}, evictions.in(RAM)},
		{"vram_bytes_evicted", count{&c.VRAM.BytesEvicted, &s.VRAMBytesEvicted}, evicted.in(VRAM)},
		{"ram_bytes_evicted", count{&c.RAM.BytesEvicted, &s.RAMBytesEvicted}, evicted.in(RAM)},

		{"prefetch_requests", count{&c.PrefetchRequests, &s.PrefetchRequests},
			only("prefetch_requests_total", "Groups fetched ahead of need.")},
		{"prefetch_hits", count{&c.PrefetchHits, &s.PrefetchHits},
			only("prefetch_hits_total", "Prefetched groups that were complete when needed.")},
		{"prefetch_late", count{&c.PrefetchLate, &s.PrefetchLate},
			only("prefetch_late_total", "Prefetched groups that were still moving when needed.")},
		{"prefetch_wasted_bytes", count{&c.PrefetchWastedBytes, &s.PrefetchWastedBytes},
			only("prefetch_wasted_bytes_total", "Prefetched bytes that were evicted unused.")},

		// Prometheus has these three as the sums of a histogram.
		{"vram_stall_time_ns", timer{&c.stalls[VRAM], &s.VRAMStallTime}, series{}},
		{"ram_stall_time_ns", timer{&c.stalls[RAM], &s.RAMStallTime}, series{}},
		{"nvme_stall_time_ns", timer{&c.stalls[NVMe], &s.NVMeStallTime}, series{}},
		{"stalls_unmeasured", count{&c.StallsUnmeasured, &s.StallsUnmeasured},
			only("stalls_unmeasured_total", "Waits that could not be timed.")},

		{"vram_budget_bytes", level{c.VRAM.Budget, &s.VRAMBudget}, budget.in(VRAM)},
		{"vram_used_bytes", level{c.VRAM.Used, &s.VRAMUsed}, used.in(VRAM)},
		{"vram_leased_bytes", level{c.VRAM.Leased.Load, &s.VRAMLeased}, leased.in(VRAM)},
		{"vram_pinned_bytes", level{c.VRAM.Pinned.Load, &s.VRAMPinned}, pinned.in(VRAM)},
		{"vram_reserved_bytes", level{c.VRAM.Reserved.Load, &s.VRAMReserved}, reserved.in(VRAM)},
		{"vram_peak_bytes", level{c.VRAM.peak.Load, &s.VRAMPeak}, peak.in(VRAM)},
		{"ram_budget_bytes", level{c.RAM.Budget, &s.RAMBudget}, budget.in(RAM)},
		{"ram_used_bytes", level{c.RAM.Used, &s.RAMUsed}, used.in(RAM)},
		{"ram_leased_bytes", level{c.RAM.Leased.Load, &s.RAMLeased}, leased.in(RAM)},
		{"ram_pinned_bytes", level{c.RAM.Pinned.Load, &s.RAMPinned}, pinned.in(RAM)},
		{"ram_reserved_bytes", level{c.RAM.Reserved.Load, &s.RAMReserved}, reserved.in(RAM)},
		{"ram_peak_bytes", level{c.RAM.peak.Load, &s.RAMPeak}, peak.in(RAM)},

		{"device_pool_hits", count{&c.PoolHits, &s.PoolHits},
			only("device_pool_hits_total", "Device allocations served by the pool.")},
		{"device_pool_misses", count{&c.PoolMisses, &s.PoolMisses},
			only("device_pool_misses_total", "Device allocations served by the driver.")},
		{"resident_bytes_requested", count{&c.ResidentBytesRequested, &s.ResidentBytesRequested},
			only("resident_requested_bytes_total", "Device memory requested for weights.")},
		{"transient_bytes_requested", count{&c.TransientBytesRequested, &s.TransientBytesRequested},
			only("transient_requested_bytes_total", "Device memory requested for scratch.")},
		{"sync_points", count{&c.SyncPoints, &s.SyncPoints},
			only("sync_points_total", "Times the host waited for the device.")},
		{"pin_failures", count{&c.PinFailures, &s.PinFailures},
			only("pin_failures_total", "Times host memory could not be pinned.")},
		{"fallback_dispatches", count{&c.FallbackDispatches, &s.FallbackDispatches},
			only("fallback_dispatches_total", "Work that took a slower path, such as a copy from unpinned memory.")},
		{"counter_overflows", count{&c.overflows, &s.CounterOverflows},
			only("saturations_total", "Additions that a counter had no room for.")},

		{"device_failed_calls", sum{&s.FailedCalls},
			only("device_failed_calls_total", "Calls to the device that failed, from all its users in the process.")},
		{"device_enter_failures", sum{&s.EnterFailures}, switches.with("step", "enter")},
		{"device_restore_failures", sum{&s.RestoreFailures}, switches.with("step", "restore")},

		{"scheduled_bytes", level{c.ScheduledBytes.Load, &s.ScheduledBytes},
			only("scheduled_bytes", "Bytes of the top tier that schedules and expert tables hold.")},
		{"schedule_bytes_uploaded", count{&c.ScheduleUploads, &s.ScheduleUploads},
			only("schedule_uploaded_bytes_total", "The uploaded bytes that schedules and expert tables moved, which are not timed.")},
		{"schedule_passes", count{&c.SchedulePasses, &s.SchedulePasses},
			only("schedule_passes_total", "Passes of schedules that reached their last step, replayed or not.")},
		{"graph_launches", count{&c.GraphLaunches, &s.GraphLaunches},
			only("graph_launches_total", "Replays of graphs that hold a schedule's steps.")},
		{"graph_chunks_replayed", count{&c.GraphChunks, &s.GraphChunks},
			only("graph_chunks_replayed_total", "Copies to the device in those replays.")},
		{"graphs_out_of_turn", count{&c.GraphsOutOfTurn, &s.GraphsOutOfTurn},
			only("graphs_out_of_turn_total", "Graphs that began at another step than the next, and so read wrong weights.")},
		{"expert_hits", count{&c.ExpertHits, &s.ExpertHits},
			only("expert_hits_total", "Chosen experts that an expert table had in VRAM.")},
		{"expert_misses", count{&c.ExpertMisses, &s.ExpertMisses},
			only("expert_misses_total", "Experts that an expert table fetched from RAM.")},
		{"expert_choices_out_of_range", count{&c.ChoicesOutOfRange, &s.ChoicesOutOfRange},
			only("expert_choices_out_of_range_total", "Choices given to an expert table that named no expert.")},

		{"kernel_launches", count{&c.launches.count, &s.KernelLaunches},
			only("kernel_launches_total", "Kernels launched.")},
		{"kernel_parameter_bytes", count{&c.launches.parameterBytes, &s.KernelParameterBytes},
			only("kernel_parameter_bytes_total", "Bytes of arguments passed to kernels.")},
		{"elements_launched", count{&c.launches.elements, &s.ElementsLaunched},
			only("launched_elements_total", "Elements that kernels were launched to produce.")},
		{"thread_slots_scheduled", count{&c.launches.slots, &s.ThreadSlotsScheduled},
			only("thread_slots_scheduled_total", "Threads launched.")},
		{"thread_slots_wasted", count{&c.launches.slotsWasted, &s.ThreadSlotsWasted},
			only("thread_slots_wasted_total", "Threads launched beyond the fewest that had room for the elements.")},
		{"thread_slot_overflows", count{&c.launches.slotOverflows, &s.ThreadSlotOverflows},
			only("thread_slot_overflows_total", "Launches whose blocks times threads overflowed.")},
		{"occupancy_sum_ppm", millionths{count{&c.launches.occupancy, &s.OccupancySumPPM}},
			only("occupancy_total", "The sum of the occupancies of measured launches, each from 0 to 1.")},
		{"occupancy_measured_launches", count{&c.launches.occupancyKnown, &s.OccupancyMeasured},
			only("occupancy_measured_launches_total", "Launches whose occupancy the driver gave.")},
		{"occupancy_unmeasured_launches", count{&c.launches.occupancyUnknown, &s.OccupancyUnmeasured},
			only("occupancy_unmeasured_launches_total", "Launches of unknown occupancy.")},

		{"timed_dispatches", count{&c.dispatches.count, &s.TimedDispatches},
			only("timed_dispatches_total", "Dispatches that were timed.")},
		{"dispatch_wall_time_ns", timer{&c.dispatches.wall, &s.DispatchWallTime},
			only("dispatch_wall_seconds_total", "Time from queuing a dispatch to seeing it complete.")},
		{"dispatch_enqueue_time_ns", timer{&c.dispatches.enqueue, &s.DispatchEnqueueTime},
			only("dispatch_enqueue_seconds_total", "Time the host spent queuing dispatches.")},
		{"dispatch_wait_time_ns", timer{&c.dispatches.wait, &s.DispatchWaitTime},
			only("dispatch_wait_seconds_total", "Time the host spent waiting for dispatches.")},
		{"dispatch_device_time_ns", timer{&c.dispatches.device, &s.DispatchDeviceTime},
			only("dispatch_device_seconds_total", "Time dispatches ran on the device, by their events.")},
		{"dispatch_device_time_max_ns", longest{&c.dispatches.deviceMax, &s.DispatchDeviceTimeMax},
			only("dispatch_device_max_seconds", "The longest dispatch on the device since the last reset.")},
		{"dispatch_device_time_missing", count{&c.dispatches.deviceMissing, &s.DispatchDeviceTimeMissing},
			only("dispatch_device_time_missing_total", "Dispatches whose events gave no time.")},

		{"kernel_cache_hits", count{&c.KernelCache.Hits, &s.KernelCacheHits},
			only("kernel_cache_hits_total", "Kernels found in memory.")},
		{"kernel_cache_persistent_hits", count{&c.KernelCache.PersistentHits, &s.KernelCachePersistentHits},
			only("kernel_cache_persistent_hits_total", "Kernels found in the cache folder.")},
		{"kernel_cache_misses", count{&c.KernelCache.Misses, &s.KernelCacheMisses},
			only("kernel_cache_misses_total", "Compilations.")},
		{"kernel_cache_persistent_errors", count{&c.KernelCache.PersistentErrors, &s.KernelCachePersistentErrors},
			only("kernel_cache_persistent_errors_total", "Compiled kernels that were damaged, rejected, unreadable or unwritable.")},
		{"kernel_cache_evictions", count{&c.KernelCache.Evictions, &s.KernelCacheEvictions},
			only("kernel_cache_evictions_total", "Kernels dropped from memory at the cap.")},
		{"kernel_cache_entries", level{c.KernelCache.Entries.Load, &s.KernelCacheEntries},
			only("kernel_cache_entries", "Kernels in memory.")},
		{"kernel_cache_bytes", level{c.KernelCache.Bytes.Used, &s.KernelCacheBytes},
			only("kernel_cache_bytes", "Bytes of compiled code and loaded modules.")},
	}
}

// figures is the table for uses that read no live value.
func (s *Snapshot) figures() []figure { return table(new(Counters), s) }

// figure is one row of the table.
type figure struct {
	name string
	cell
	series series // zero if the figure is not exported by itself
}
