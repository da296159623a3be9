// tierstore: a tiered weight store for model inference. Link with -ltierstore.
//
// Errors. Functions return a tierstore_status. After a failure, tierstore_error()
// gives its cause and remedy, and outputs are left as they were.
//
// Handles. A handle is never zero and never reused, so one that is stale or of
// another kind gives an error. Closing a store ends all of its handles.
//
// Pointers must not be NULL, except for `options`, `wait` and arrays of length
// zero. Strings are UTF-8. Options are a JSON object, whose keys are all optional.
// A string returned through `char **json` is the caller's, for tierstore_free().
//
// Threads. Any function may be called from any thread. None works in a process
// that was forked after the library was loaded.
#ifndef TIERSTORE_H
#define TIERSTORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TIERSTORE_VERSION "0.1.0"

typedef uint64_t tierstore_handle;
typedef tierstore_handle tierstore_store;    // budgets on one or more devices, or one device's view of them
typedef tierstore_handle tierstore_model;    // a checkpoint in a store
typedef tierstore_handle tierstore_consumer; // one caller's stream, and its order of access
typedef tierstore_handle tierstore_lease;    // groups held in place for a consumer
typedef tierstore_handle tierstore_schedule; // a fixed order of steps, which a CUDA graph can capture
typedef tierstore_handle tierstore_table;    // slots for experts, which the device fills itself
typedef tierstore_handle tierstore_draft;    // weights on their way to being published

typedef enum {
	TIERSTORE_OK = 0,
	TIERSTORE_WAITING = 1,         // no error: see tierstore_wait
	TIERSTORE_ERR_ARGUMENT = 2,    // an argument cannot be right
	TIERSTORE_ERR_CLOSED = 3,      // the handle was closed, unloaded or released
	TIERSTORE_ERR_NOT_FOUND = 4,   // no such group, tensor or published key
	TIERSTORE_ERR_NO_FILE = 5,     // no such path, model or bucket
	TIERSTORE_ERR_TOO_LARGE = 6,   // it can never fit: see tierstore_error_needed()
	TIERSTORE_ERR_BUSY = 7,        // waiting would deadlock: release a lease first
	TIERSTORE_ERR_LEASED = 8,      // leases are in the way; the message names them
	TIERSTORE_ERR_CHECKPOINT = 9,  // the files are broken, or are no checkpoint
	TIERSTORE_ERR_CHANGED = 10,    // a file was modified after it was loaded
	TIERSTORE_ERR_DAMAGED = 11,    // published weights failed a checksum: publish them again
	TIERSTORE_ERR_CACHE = 12,      // the cache folder is full, read-only, or a newer version's
	TIERSTORE_ERR_DEVICE = 13,     // the device is absent or out of memory, or the stream is capturing
	TIERSTORE_ERR_CANCELLED = 14,  // tierstore_cancel() ended the call
	TIERSTORE_ERR_FORK = 15,       // the process was forked after the library was loaded
	TIERSTORE_ERR_OTHER = 16,      // such as a failed read or driver call
	TIERSTORE_ERR_DEVICE_LOST = 17, // the device can do no more work: release, close, and restart the process
	TIERSTORE_ERR_ORIGIN = 18,     // the hub or S3 refused, or could not be reached
	TIERSTORE_ERR_DISCONNECTED = 19, // there is no server, or it has gone: release, close, and connect again
} tierstore_status;

// The library's version, which may be newer than this header's.
const char *tierstore_version(void);
// This thread's latest failure. The string lasts until its next one.
const char *tierstore_error(void);
// The least budget that works, in bytes, if that failure was TIERSTORE_ERR_TOO_LARGE.
int64_t tierstore_error_needed(void);
void tierstore_free(char *json);

// ---- Waiting

// A function that may wait takes one of these, or NULL to wait until it is done.
//
// If it is not done after timeout_ms, it returns TIERSTORE_WAITING and goes on in
// the background, keeping its place in line. Until tierstore_resume() or
// tierstore_cancel() returns another status, which is then the function's own,
// everything that was passed to it must stay valid.
typedef struct {
	int64_t timeout_ms;       // negative: no limit
	tierstore_handle pending; // set with TIERSTORE_WAITING
} tierstore_wait;

// Waits for up to timeout_ms more, or without limit if that is negative.
tierstore_status tierstore_resume(tierstore_handle pending, int64_t timeout_ms);
// Stops the call, and returns when it has ended: with TIERSTORE_ERR_CANCELLED, or
// with its outcome if that came first. After TIERSTORE_OK, its outputs are yours.
tierstore_status tierstore_cancel(tierstore_handle pending);

// ---- Stores

// Options: "device", "vram", "ram", "cache_dir", "cache_size", "pack", "reads", "trace", "socket", "client_vram", "metrics".
// Several devices are a list, "cuda:0,cuda:1", or "all". Consumers work on the first; for another, see tierstore_on().
tierstore_status tierstore_open(const char *options, tierstore_store *store);
// A store whose weights belong to the server at the socket; NULL is where tierctl looks. Its leases are mapped read-only.
tierstore_status tierstore_connect(const char *socket, tierstore_store *store);
// As tierstore_connect(), to one of the server's devices; NULL is its first. A GPU is named as this process numbers it.
tierstore_status tierstore_connect_to(const char *socket, const char *device, tierstore_store *store);
// The store as one of its "devices" sees it. The view's consumers work on that device, its models are placed
// there alone, and its VRAM budget and figures are that device's. A view need not be freed, since it ends with
// the store. Closing it closes the store; tierstore_drop() ends only its handle, and what was made through it goes on.
tierstore_status tierstore_on(tierstore_store store, const char *device, tierstore_store *view);
// Frees everything. While leases are out it frees nothing, refuses new work, and
// gives TIERSTORE_ERR_LEASED; call it again after their release.
tierstore_status tierstore_close(tierstore_store store);
// {"device": "cuda:0" | "sim" | "none", "devices", "warnings"}. "device" is where its consumers work. "devices" names
// each for tierstore_on(), with one that is listed again as "cuda:0#2". Show the warnings, if any: they say why "auto" found no GPU.
tierstore_status tierstore_store_info(tierstore_store store, char **json);
tierstore_status tierstore_stats(tierstore_store store, char **json);
// The budget of the tier that leases point into. It is cheap enough for every forward pass.
tierstore_status tierstore_budget(tierstore_store store, tierstore_wait *wait, int64_t *bytes);
// Options: "vram", "ram".
tierstore_status tierstore_set_budget(tierstore_store store, const char *options, tierstore_wait *wait);

// Ends a store, model, consumer, lease, schedule, table or draft, as its own function would. What
// leases or a graph capture keep from being freed now is freed later. It suits
// destructors, which cannot try again.
tierstore_status tierstore_drop(tierstore_handle handle);

// ---- Models
//
// A path is local, hf://org/name[@revision][/file] or s3://bucket/prefix. HF_ and
// AWS_ variables are read once, as the library is loaded.

// Describes a checkpoint, with no store.
tierstore_status tierstore_inspect(const char *path, tierstore_wait *wait, char **json);
// Reads a checkpoint's headers. Options: "name", "priority", "groups", "with", "alone".
tierstore_status tierstore_load(tierstore_store store, const char *path, const char *options,
	tierstore_wait *wait, tierstore_model *model);
tierstore_status tierstore_unload(tierstore_model model, tierstore_wait *wait);
// As tierstore_inspect(), with "least_budget".
tierstore_status tierstore_model_info(tierstore_model model, char **json);
// Keeps groups in the top tier, or with none named the whole model.
tierstore_status tierstore_pin(tierstore_model model, const char *const *groups, size_t count, tierstore_wait *wait);
tierstore_status tierstore_unpin(tierstore_model model, const char *const *groups, size_t count);
// Moves the model down to the tier "ram" or "nvme". These two also take a schedule or a table, whose graphs replay again after the wake.
tierstore_status tierstore_sleep(tierstore_model model, const char *tier, tierstore_wait *wait);
tierstore_status tierstore_wake(tierstore_model model, tierstore_wait *wait);
// Packs now what a store with the option "pack" would pack in the background.
tierstore_status tierstore_pack(tierstore_model model, tierstore_wait *wait);
// Fetches a remote model into the cache folder, ahead of need.
tierstore_status tierstore_pull(tierstore_model model, tierstore_wait *wait);
// Copies into a folder those of a remote model's files that match a pattern, such as "*.json".
tierstore_status tierstore_save_files(tierstore_model model, const char *folder,
	const char *const *patterns, size_t count, tierstore_wait *wait);
// Weights of lower priority are evicted first.
tierstore_status tierstore_set_priority(tierstore_model model, int32_t priority);

// ---- Consumers

// The stream is a CUstream or cudaStream_t that outlives the consumer, or zero for
// the legacy default stream. Give each worker its own consumer.
tierstore_status tierstore_consumer_open(tierstore_store store, uintptr_t stream, tierstore_consumer *consumer);
tierstore_status tierstore_consumer_close(tierstore_consumer consumer);
// Waits for all that is queued on the consumer's stream.
tierstore_status tierstore_sync(tierstore_consumer consumer, tierstore_wait *wait);
// Hints at the next acquires, and returns at once.
tierstore_status tierstore_prefetch(tierstore_consumer consumer, tierstore_model model,
	const char *const *groups, size_t count);

// The caller's memory: set host or device.
typedef struct {
	void *host;
	uintptr_t device;
	int64_t bytes;
} tierstore_buffer;

// A tensor, or a slice of it, and a buffer of exactly its size.
typedef struct {
	const char *tensor;
	tierstore_buffer buffer;
	int32_t sliced; // if not zero, only the indices [start, stop) of dimension dim
	int32_t dim;
	int64_t start, stop;
} tierstore_target;

// Fills the caller's memory, after the work queued on the consumer's stream, and
// keeps nothing. Many targets in one call go faster than one a call.
tierstore_status tierstore_copy(tierstore_consumer consumer, tierstore_model model,
	const tierstore_target *targets, size_t count, tierstore_wait *wait);

// ---- Leases

// Leases the groups, all or none. Their memory is read-only, and valid for work
// that is queued on the consumer's stream before the release.
tierstore_status tierstore_acquire(tierstore_consumer consumer, tierstore_model model,
	const char *const *groups, size_t count, tierstore_wait *wait, tierstore_lease *lease);
// Does not wait: the memory is reused only after the work queued so far. During a
// graph capture it fails, and the lease goes on.
tierstore_status tierstore_release(tierstore_lease lease);
// A tensor's address, which is a multiple of 256, and zero if it is empty.
tierstore_status tierstore_address(tierstore_lease lease, const char *tensor, uintptr_t *address, int64_t *bytes);
// The addresses of every part of every group, in order. *count is how many there
// are; at most capacity are written.
tierstore_status tierstore_addresses(tierstore_lease lease, uintptr_t *addresses, size_t capacity, size_t *count);
// [{"name", "group", "dtype", "shape", "bytes"}], in the same order.
tierstore_status tierstore_lease_info(tierstore_lease lease, char **json);
// Gives a second handle to the lease, valid for work on another stream, or the
// same. The memory is held until each handle has been released.
tierstore_status tierstore_share(tierstore_lease lease, uintptr_t stream, tierstore_lease *shared);

// ---- Schedules

// Decides what stays in VRAM and what streams from pinned RAM, and reads it all. Options: "order", "groups", "resident",
// "sparse", "rows": {group: count}, "vram", "yield". It holds its memory as a lease does, until it sleeps or is closed.
// A connected store has none.
tierstore_status tierstore_schedule_open(tierstore_consumer consumer, tierstore_model model, const char *options,
	tierstore_wait *wait, tierstore_schedule *schedule);
// {"order": [group], "tensors": [{"name", "group", "dtype", "shape", "bytes", "address"}], "status"}.
// An address never changes, but is valid only in its group's turn, unless that is resident.
tierstore_status tierstore_schedule_info(tierstore_schedule schedule, char **json);
// Begins a step's turn, for the work that is queued on the stream until the next step. It does not wait,
// and can be captured. Steps come in order, but step 0 is always in turn.
tierstore_status tierstore_step(tierstore_schedule schedule, uintptr_t stream, int32_t step);
// Has the stream of the latest step wait for the schedule's copies. Call it after
// a pass, and before a capture ends or begins or the stream changes. It also ends a table's pass.
tierstore_status tierstore_join(tierstore_schedule schedule);
// Waits for all work on the device. No graph of the schedule may be replayed afterwards.
tierstore_status tierstore_schedule_close(tierstore_schedule schedule);

// ---- Expert tables

// Reads all the experts into pinned RAM, and takes VRAM for slots. Options: "layers" ([{"experts": [group], "joined"}]),
// "groups", "vram", "slots", "yield". It holds its memory as a schedule does.
tierstore_status tierstore_table_open(tierstore_consumer consumer, tierstore_model model, const char *options,
	tierstore_wait *wait, tierstore_table *table);
// {"layers": [{"experts", "slots", "map", "stacks": [{"name", "dtype", "shape", "bytes", "address"}]}], "status"}.
// A stack's first dimension is the slots. "map" is the address of each expert's slot after a fetch, as int32, or -1.
tierstore_status tierstore_table_info(tierstore_table table, char **json);

// A router's output, in device memory. It may repeat an expert, and pad with -1.
typedef struct {
	uintptr_t experts;
	uintptr_t slots; // if not zero, gets the slot of each choice, or -1 for one that names no expert of the wave
	int64_t count;
	int32_t wide; // both are int64, and not int32
} tierstore_choices;

// How many fetches a layer takes for so many choices: one, unless they could name more experts than it has slots.
tierstore_status tierstore_waves(tierstore_table table, int32_t layer, int64_t choices, int32_t *waves);
// Queues all that gives the chosen experts of a wave their slots, until the table's next fetch. It does not wait, and can be captured.
tierstore_status tierstore_fetch(tierstore_table table, uintptr_t stream, int32_t layer, int32_t wave, const tierstore_choices *choices);
tierstore_status tierstore_table_close(tierstore_table table);

// ---- Publishing

typedef struct {
	const char *name;
	const char *dtype; // as safetensors or GGUF spell it: "BF16", "Q4_K"
	const int64_t *shape;
	size_t rank;
	tierstore_buffer buffer;
} tierstore_weight;

// Writes the weights to the cache folder under a key, all or nothing, and loads
// them. Device memory is read after the work queued on the consumer's stream.
tierstore_status tierstore_publish(tierstore_consumer consumer, const char *key,
	const tierstore_weight *weights, size_t count, tierstore_wait *wait, tierstore_model *model);
// Loads what was published. TIERSTORE_ERR_NOT_FOUND means that it must be made
// again. Options: "name", "priority", "groups", "with".
tierstore_status tierstore_find(tierstore_store store, const char *key, const char *options,
	tierstore_wait *wait, tierstore_model *model);

// Publishes piece by piece. tensors is JSON: [{"name", "dtype", "shape", "bytes"}].
tierstore_status tierstore_draft_begin(tierstore_consumer consumer, const char *key, const char *tensors,
	tierstore_wait *wait, tierstore_draft *draft);
tierstore_status tierstore_draft_write(tierstore_draft draft, const char *tensor, int64_t offset,
	const tierstore_buffer *piece, tierstore_wait *wait);
// Fails if a byte was never written. The entry is then safe from eviction until the draft is closed.
tierstore_status tierstore_draft_commit(tierstore_draft draft, tierstore_wait *wait);
// Discards a draft that was not committed.
tierstore_status tierstore_draft_close(tierstore_draft draft);

#ifdef __cplusplus
}
#endif

#endif
