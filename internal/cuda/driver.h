// The part of the CUDA driver API that tierstore uses, declared here so that
// building needs no toolkit. Every ts_ function that takes a ts_context enters
// it, makes its calls and restores the caller's context, all on one OS thread.
#ifndef TIERSTORE_DRIVER_H
#define TIERSTORE_DRIVER_H

#include <stddef.h>
#include <stdint.h>

typedef struct ts_driver ts_driver;

typedef struct {
	ts_driver *driver;
	uintptr_t context;
	int device;
	int exportable;
} ts_context;

// The outcome of a call: a CUresult, the driver function that returned it if
// it is not zero, and the call's values. Returned by value, so that Go hands C
// no pointers to fill. A failure to restore the caller's context is kept apart,
// since the work was done all the same.
typedef struct {
	int code;
	const char *call;
	int entering; // the failure came before any work
	int restore_code;
	const char *restore_call;
	uint64_t value, extra;
} ts_result;

ts_driver *ts_load(const char *library, char *why, size_t why_size);
const char *ts_error_name(ts_driver *d, int code);
const char *ts_error_text(ts_driver *d, int code);
ts_result ts_init(ts_driver *d);
ts_result ts_device(ts_driver *d, int ordinal, char *name, int name_size, char *uuid);
ts_result ts_attribute(ts_driver *d, int device, int attribute);
ts_result ts_retain(ts_driver *d, int device);
ts_result ts_release(ts_context c);
ts_result ts_current(ts_driver *d);

ts_result ts_probe(ts_context c);
ts_result ts_memory(ts_context c);
ts_result ts_granule(ts_context c);
ts_result ts_reserve(ts_context c, size_t size, size_t align);
ts_result ts_unreserve(ts_context c, uint64_t at, size_t size);
ts_result ts_create(ts_context c, size_t size);
ts_result ts_destroy(ts_context c, uint64_t handle);
ts_result ts_map(ts_context c, uint64_t at, size_t size, uint64_t handle, int writable);
ts_result ts_export(ts_context c, uint64_t handle);
ts_result ts_import(ts_context c, int fd);
ts_result ts_unmap(ts_context c, uint64_t at, size_t size);
ts_result ts_pin(ts_context c, void *host, size_t size);
ts_result ts_unpin(ts_context c, void *host);

ts_result ts_new_stream(ts_context c);
ts_result ts_destroy_stream(ts_context c, uintptr_t stream);
ts_result ts_sync(ts_context c, uintptr_t stream);
ts_result ts_new_event(ts_context c, int timed);
ts_result ts_destroy_event(ts_context c, uintptr_t event);
ts_result ts_record(ts_context c, uintptr_t event, uintptr_t stream);
ts_result ts_wait(ts_context c, uintptr_t stream, uintptr_t event);
ts_result ts_await(ts_context c, uintptr_t event, int64_t patience_ns);
ts_result ts_elapsed(ts_context c, uintptr_t from, uintptr_t to);
ts_result ts_upload(ts_context c, uintptr_t stream, uint64_t dst, const void *src, size_t size);
ts_result ts_download(ts_context c, uintptr_t stream, void *dst, uint64_t src, size_t size);
ts_result ts_copy(ts_context c, uintptr_t stream, uint64_t dst, uint64_t src, size_t size);

ts_result ts_drain(ts_context c);
ts_result ts_capture(ts_context c, uintptr_t stream);
ts_result ts_mark(ts_context c, uintptr_t event, uintptr_t stream);
ts_result ts_follow(ts_context c, uintptr_t stream, uintptr_t event);
ts_result ts_begin_capture(ts_context c, uintptr_t stream);
ts_result ts_end_capture(ts_context c, uintptr_t stream);
ts_result ts_replay(ts_context c, uintptr_t graph, uintptr_t stream);
ts_result ts_destroy_graph(ts_context c, uintptr_t graph);

ts_result ts_load_module(ts_context c, const void *image);
ts_result ts_unload_module(ts_context c, uintptr_t module);
ts_result ts_function(ts_context c, uintptr_t module, const char *name);
ts_result ts_resident_blocks(ts_context c, uintptr_t function, int threads);
ts_result ts_launch(ts_context c, uintptr_t stream, uintptr_t function, unsigned blocks, unsigned threads,
		    const uint64_t *args, int count);

#define TS_MAX_ARGS 16

#endif
