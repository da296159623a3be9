#define _GNU_SOURCE
#include "driver.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum {
	NOT_READY = 600,
	NOT_SUPPORTED = 801,
	CAPTURE_UNSUPPORTED = 900,
	CAPTURE_MODE_RELAXED = 2,
	STREAM_NON_BLOCKING = 1,
	EVENT_DISABLE_TIMING = 2,
	HOST_REGISTER_PORTABLE = 1,
	ALLOCATION_PINNED = 1,
	HANDLE_FILE_DESCRIPTOR = 1,
	LOCATION_DEVICE = 1,
	ACCESS_READ = 1,
	ACCESS_READ_WRITE = 3,
};

typedef struct {
	int type, handle_types, location_type, location_id;
	void *win32;
	unsigned char flags[8];
} allocation_properties;

typedef struct {
	int location_type, location_id, flags;
} access_description;

// The unsuffixed names of the _v2 functions still resolve, to 32-bit versions.
#define DRIVER_FUNCTIONS(F) \
	F(cuInit, unsigned) \
	F(cuDriverGetVersion, int *) \
	F(cuGetErrorName, int, const char **) \
	F(cuGetErrorString, int, const char **) \
	F(cuDeviceGetCount, int *) \
	F(cuDeviceGet, int *, int) \
	F(cuDeviceGetName, char *, int, int) \
	F(cuDeviceGetUuid_v2, char *, int) \
	F(cuDeviceGetAttribute, int *, int, int) \
	F(cuDevicePrimaryCtxRetain, uintptr_t *, int) \
	F(cuDevicePrimaryCtxRelease_v2, int) \
	F(cuCtxGetCurrent, uintptr_t *) \
	F(cuCtxPushCurrent_v2, uintptr_t) \
	F(cuCtxPopCurrent_v2, uintptr_t *) \
	F(cuThreadExchangeStreamCaptureMode, int *) \
	F(cuMemGetInfo_v2, uint64_t *, uint64_t *) \
	F(cuMemGetAllocationGranularity, uint64_t *, const allocation_properties *, int) \
	F(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t) \
	F(cuMemAddressFree, uint64_t, size_t) \
	F(cuMemCreate, uint64_t *, size_t, const allocation_properties *, uint64_t) \
	F(cuMemRelease, uint64_t) \
	F(cuMemExportToShareableHandle, int *, uint64_t, int, uint64_t) \
	F(cuMemImportFromShareableHandle, uint64_t *, intptr_t, int) \
	F(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t) \
	F(cuMemSetAccess, uint64_t, size_t, const access_description *, size_t) \
	F(cuMemUnmap, uint64_t, size_t) \
	F(cuMemHostRegister_v2, void *, size_t, unsigned) \
	F(cuMemHostUnregister, void *) \
	F(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, uintptr_t) \
	F(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, uintptr_t) \
	F(cuCtxGetStreamPriorityRange, int *, int *) \
	F(cuStreamCreateWithPriority, uint64_t *, unsigned, int) \
	F(cuStreamDestroy_v2, uintptr_t) \
	F(cuStreamSynchronize, uintptr_t) \
	F(cuStreamIsCapturing, uintptr_t, int *) \
	F(cuStreamWaitEvent, uintptr_t, uintptr_t, unsigned) \
	F(cuEventCreate, uint64_t *, unsigned) \
	F(cuEventDestroy_v2, uintptr_t) \
	F(cuEventRecord, uintptr_t, uintptr_t) \
	F(cuEventQuery, uintptr_t) \
	F(cuEventElapsedTime, float *, uintptr_t, uintptr_t) \
	F(cuModuleLoadData, uint64_t *, const void *) \
	F(cuModuleUnload, uintptr_t) \
	F(cuModuleGetFunction, uint64_t *, uintptr_t, const char *) \
	F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, uintptr_t, int, size_t) \
	F(cuLaunchKernel, uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, uintptr_t, \
	  void **, void **)

// Only schedules need these, so a driver that lacks one fails just that call.
#define GRAPH_FUNCTIONS(F) \
	F(cuCtxSynchronize, void) \
	F(cuStreamGetCaptureInfo_v2, uintptr_t, int *, uint64_t *, void *, void *, void *) \
	F(cuStreamBeginCapture_v2, uintptr_t, int) \
	F(cuStreamEndCapture, uintptr_t, uintptr_t *) \
	F(cuGraphInstantiateWithFlags, uint64_t *, uintptr_t, unsigned long long) \
	F(cuGraphDestroy, uintptr_t) \
	F(cuGraphLaunch, uintptr_t, uintptr_t) \
	F(cuGraphExecDestroy, uintptr_t) \
	F(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, uintptr_t)

struct ts_driver {
#define FIELD(name, ...) int (*name)(__VA_ARGS__);
	DRIVER_FUNCTIONS(FIELD)
	GRAPH_FUNCTIONS(FIELD)
};

// CALL calls the driver d and is true on success. The first failure stays in r.
#define CALL(name, ...) check(&r, #name, d->name ? d->name(__VA_ARGS__) : NOT_SUPPORTED)

static int check(ts_result *r, const char *call, int code) {
	if (code != 0 && r->code == 0) {
		r->code = code;
		r->call = call;
	}
	return code == 0;
}

// RESTORE is CALL for the way out of a context.
#define RESTORE(name, ...) check_restore(&r, #name, d->name(__VA_ARGS__))

static void check_restore(ts_result *r, const char *call, int code) {
	if (code != 0 && r->restore_code == 0) {
		r->restore_code = code;
		r->restore_call = call;
	}
}

// WITHIN is the body of a function that runs statements inside the context c.
// Relaxed capture mode keeps our calls from invalidating a graph that another
// thread is capturing.
#define WITHIN(c, ...) \
	ts_driver *d = (c).driver; \
	ts_result r = {.entering = 1}; \
	int mode = CAPTURE_MODE_RELAXED; \
	uintptr_t ours; \
	if (!CALL(cuCtxPushCurrent_v2, (c).context)) \
		return r; \
	if (CALL(cuThreadExchangeStreamCaptureMode, &mode)) { \
		r.entering = 0; \
		__VA_ARGS__; \
		RESTORE(cuThreadExchangeStreamCaptureMode, &mode); \
	} \
	RESTORE(cuCtxPopCurrent_v2, &ours); \
	return r

ts_driver *ts_load(const char *library, char *why, size_t why_size) {
	void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
	if (!handle) {
		snprintf(why, why_size, "%s", dlerror());
		return NULL;
	}
	ts_driver *d = calloc(1, sizeof *d);
	if (!d) {
		snprintf(why, why_size, "out of memory");
		return NULL;
	}
#define BIND(name, ...) \
	if (!(*(void **)&d->name = dlsym(handle, #name))) { \
		snprintf(why, why_size, "%s lacks " #name ", which came by CUDA 11.4", library); \
		free(d); \
		return NULL; \
	}
	DRIVER_FUNCTIONS(BIND)
#define FIND(name, ...) *(void **)&d->name = dlsym(handle, #name);
	GRAPH_FUNCTIONS(FIND)
	return d;
}

const char *ts_error_name(ts_driver *d, int code) {
	const char *name = NULL;
	return d->cuGetErrorName(code, &name) == 0 && name ? name : "CUDA error";
}

const char *ts_error_text(ts_driver *d, int code) {
	const char *text = NULL;
	return d->cuGetErrorString(code, &text) == 0 && text ? text : "unknown";
}

ts_result ts_init(ts_driver *d) {
	ts_result r = {0};
	int count = 0, version = 0;
	if (CALL(cuInit, 0) && CALL(cuDeviceGetCount, &count))
		CALL(cuDriverGetVersion, &version);
	r.value = count;
	r.extra = version;
	return r;
}

ts_result ts_device(ts_driver *d, int ordinal, char *name, int name_size, char *uuid) {
	ts_result r = {0};
	int device = 0;
	if (CALL(cuDeviceGet, &device, ordinal) && CALL(cuDeviceGetName, name, name_size, device))
		CALL(cuDeviceGetUuid_v2, uuid, device);
	r.value = device;
	return r;
}

ts_result ts_attribute(ts_driver *d, int device, int attribute) {
	ts_result r = {0};
	int value = 0;
	CALL(cuDeviceGetAttribute, &value, attribute, device);
	r.value = value;
	return r;
}

ts_result ts_retain(ts_driver *d, int device) {
	ts_result r = {0};
	uintptr_t context = 0;
	CALL(cuDevicePrimaryCtxRetain, &context, device);
	r.value = context;
	return r;
}

ts_result ts_release(ts_context c) {
	ts_driver *d = c.driver;
	ts_result r = {0};
	CALL(cuDevicePrimaryCtxRelease_v2, c.device);
	return r;
}

ts_result ts_current(ts_driver *d) {
	ts_result r = {0};
	uintptr_t context = 0;
	CALL(cuCtxGetCurrent, &context);
	r.value = context;
	return r;
}

static allocation_properties on_device(ts_context c) {
	return (allocation_properties){
		.type = ALLOCATION_PINNED,
		.handle_types = c.exportable ? HANDLE_FILE_DESCRIPTOR : 0,
		.location_type = LOCATION_DEVICE,
		.location_id = c.device,
	};
}

// Each of these calls reports a sticky error, and none waits for queued work or touches a stream.
ts_result ts_probe(ts_context c) {
	uint64_t event = 0;
	WITHIN(c, if (CALL(cuEventCreate, &event, EVENT_DISABLE_TIMING)) {
		CALL(cuEventQuery, event);
		CALL(cuEventDestroy_v2, event);
	});
}

ts_result ts_memory(ts_context c) { WITHIN(c, CALL(cuMemGetInfo_v2, &r.value, &r.extra)); }

ts_result ts_granule(ts_context c) {
	allocation_properties properties = on_device(c);
	WITHIN(c, CALL(cuMemGetAllocationGranularity, &r.value, &properties, 0));
}

ts_result ts_reserve(ts_context c, size_t size, size_t align) {
	WITHIN(c, CALL(cuMemAddressReserve, &r.value, size, align, 0, 0));
}

ts_result ts_unreserve(ts_context c, uint64_t at, size_t size) { WITHIN(c, CALL(cuMemAddressFree, at, size)); }

ts_result ts_create(ts_context c, size_t size) {
	allocation_properties properties = on_device(c);
	WITHIN(c, CALL(cuMemCreate, &r.value, size, &properties, 0));
}

ts_result ts_destroy(ts_context c, uint64_t handle) { WITHIN(c, CALL(cuMemRelease, handle)); }

ts_result ts_export(ts_context c, uint64_t handle) {
	int fd = -1;
	WITHIN(c, CALL(cuMemExportToShareableHandle, &fd, handle, HANDLE_FILE_DESCRIPTOR, 0); r.value = fd);
}

ts_result ts_import(ts_context c, int fd) {
	WITHIN(c, CALL(cuMemImportFromShareableHandle, &r.value, fd, HANDLE_FILE_DESCRIPTOR));
}

ts_result ts_map(ts_context c, uint64_t at, size_t size, uint64_t handle, int writable) {
	access_description access = {LOCATION_DEVICE, c.device, writable ? ACCESS_READ_WRITE : ACCESS_READ};
	WITHIN(c, if (CALL(cuMemMap, at, size, 0, handle, 0) && !CALL(cuMemSetAccess, at, size, &access, 1))
			  CALL(cuMemUnmap, at, size));
}

ts_result ts_unmap(ts_context c, uint64_t at, size_t size) { WITHIN(c, CALL(cuMemUnmap, at, size)); }

ts_result ts_pin(ts_context c, void *host, size_t size) {
	WITHIN(c, CALL(cuMemHostRegister_v2, host, size, HOST_REGISTER_PORTABLE));
}

ts_result ts_unpin(ts_context c, void *host) { WITHIN(c, CALL(cuMemHostUnregister, host)); }

ts_result ts_new_stream(ts_context c) {
	int least = 0, greatest = 0;
	WITHIN(c, if (CALL(cuCtxGetStreamPriorityRange, &least, &greatest))
			  CALL(cuStreamCreateWithPriority, &r.value, STREAM_NON_BLOCKING, greatest));
}

ts_result ts_destroy_stream(ts_context c, uintptr_t stream) { WITHIN(c, CALL(cuStreamDestroy_v2, stream)); }

// An event that went into a graph would never fire for us, and waiting for an outside
// one, or for the stream, would break the capture: refuse all before they do harm.
#define NOT_CAPTURING(stream) \
	(CALL(cuStreamIsCapturing, stream, &capturing) && \
	 check(&r, "cuStreamIsCapturing", capturing ? CAPTURE_UNSUPPORTED : 0))

ts_result ts_sync(ts_context c, uintptr_t stream) {
	int capturing = 0;
	WITHIN(c, if (NOT_CAPTURING(stream)) CALL(cuStreamSynchronize, stream));
}

ts_result ts_new_event(ts_context c, int timed) {
	WITHIN(c, CALL(cuEventCreate, &r.value, timed ? 0 : EVENT_DISABLE_TIMING));
}

ts_result ts_destroy_event(ts_context c, uintptr_t event) { WITHIN(c, CALL(cuEventDestroy_v2, event)); }

ts_result ts_record(ts_context c, uintptr_t event, uintptr_t stream) {
	int capturing = 0;
	WITHIN(c, if (NOT_CAPTURING(stream)) CALL(cuEventRecord, event, stream));
}

ts_result ts_wait(ts_context c, uintptr_t stream, uintptr_t event) {
	int capturing = 0;
	WITHIN(c, if (NOT_CAPTURING(stream)) CALL(cuStreamWaitEvent, stream, event, 0));
}

// Polling, unlike cuEventSynchronize, can be given up and burns no core. The
// naps grow with the wait, so that a long kernel is asked about less often.
static int poll_event(ts_driver *d, uintptr_t event, int64_t patience_ns) {
	int code = d->cuEventQuery(event);
	for (int64_t waited = 0; code == NOT_READY && waited < patience_ns; code = d->cuEventQuery(event)) {
		struct timespec nap = {.tv_nsec = 10000 + waited / 16};
		nanosleep(&nap, NULL);
		waited += nap.tv_nsec;
	}
	return code;
}

ts_result ts_await(ts_context c, uintptr_t event, int64_t patience_ns) {
	WITHIN(c, int code = poll_event(d, event, patience_ns);
	       r.value = code != NOT_READY && check(&r, "cuEventQuery", code));
}

ts_result ts_elapsed(ts_context c, uintptr_t from, uintptr_t to) {
	float ms = 0;
	WITHIN(c, CALL(cuEventElapsedTime, &ms, from, to); r.value = (uint64_t)(int64_t)(ms * 1e6));
}

ts_result ts_upload(ts_context c, uintptr_t stream, uint64_t dst, const void *src, size_t size) {
	WITHIN(c, CALL(cuMemcpyHtoDAsync_v2, dst, src, size, stream));
}

ts_result ts_download(ts_context c, uintptr_t stream, void *dst, uint64_t src, size_t size) {
	WITHIN(c, CALL(cuMemcpyDtoHAsync_v2, dst, src, size, stream));
}

ts_result ts_copy(ts_context c, uintptr_t stream, uint64_t dst, uint64_t src, size_t size) {
	WITHIN(c, CALL(cuMemcpyDtoDAsync_v2, dst, src, size, stream));
}

ts_result ts_drain(ts_context c) { WITHIN(c, CALL(cuCtxSynchronize)); }

// value is zero unless the stream is capturing, and else tells this capture from all others.
ts_result ts_capture(ts_context c, uintptr_t stream) {
	int status = 0;
	uint64_t id = 0;
	WITHIN(c, CALL(cuStreamGetCaptureInfo_v2, stream, &status, &id, NULL, NULL, NULL); r.value = status ? id + 1 : 0);
}

ts_result ts_mark(ts_context c, uintptr_t event, uintptr_t stream) { WITHIN(c, CALL(cuEventRecord, event, stream)); }

ts_result ts_follow(ts_context c, uintptr_t stream, uintptr_t event) {
	WITHIN(c, CALL(cuStreamWaitEvent, stream, event, 0));
}

// A relaxed capture may end on another thread than it began, as a goroutine's will.
ts_result ts_begin_capture(ts_context c, uintptr_t stream) {
	WITHIN(c, CALL(cuStreamBeginCapture_v2, stream, CAPTURE_MODE_RELAXED));
}

ts_result ts_end_capture(ts_context c, uintptr_t stream) {
	uintptr_t graph = 0;
	WITHIN(c, if (CALL(cuStreamEndCapture, stream, &graph)) {
		CALL(cuGraphInstantiateWithFlags, &r.value, graph, 0);
		CALL(cuGraphDestroy, graph);
	});
}

ts_result ts_replay(ts_context c, uintptr_t graph, uintptr_t stream) { WITHIN(c, CALL(cuGraphLaunch, graph, stream)); }

ts_result ts_destroy_graph(ts_context c, uintptr_t graph) { WITHIN(c, CALL(cuGraphExecDestroy, graph)); }

ts_result ts_load_module(ts_context c, const void *image) { WITHIN(c, CALL(cuModuleLoadData, &r.value, image)); }

ts_result ts_unload_module(ts_context c, uintptr_t module) { WITHIN(c, CALL(cuModuleUnload, module)); }

ts_result ts_function(ts_context c, uintptr_t module, const char *name) {
	WITHIN(c, CALL(cuModuleGetFunction, &r.value, module, name));
}

ts_result ts_resident_blocks(ts_context c, uintptr_t function, int threads) {
	int blocks = 0;
	WITHIN(c, CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, function, threads, 0); r.value = blocks);
}

ts_result ts_launch(ts_context c, uintptr_t stream, uintptr_t function, unsigned blocks, unsigned threads,
		    const uint64_t *args, int count) {
	void *params[TS_MAX_ARGS];
	for (int i = 0; i < count; i++)
		params[i] = (void *)&args[i];
	WITHIN(c, CALL(cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, 0, stream, params, NULL));
}
