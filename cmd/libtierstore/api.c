// The entry points. Each checks for a fork before it enters Go, whose threads a
// child lacks: there, a call into Go could wait for ever.
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#include "_cgo_export.h"

static bool forked;
static pthread_key_t message_key;
static __thread int64_t needed_budget;

static void note_fork(void) { forked = true; }

__attribute__((constructor)) static void set_up(void) {
	pthread_key_create(&message_key, free);
	pthread_atfork(NULL, NULL, note_fork);
}

void set_failure(char *message, int64_t needed) {
	free(pthread_getspecific(message_key));
	pthread_setspecific(message_key, message);
	needed_budget = needed;
}

static tierstore_status refuse_fork(void) {
	set_failure(strdup("tierstore cannot be used in a process that was forked after its library was loaded; "
		"fork before the first use, or start workers with exec (in Python, multiprocessing's \"spawn\")"), 0);
	return TIERSTORE_ERR_FORK;
}

const char *tierstore_version(void) { return TIERSTORE_VERSION; }

const char *tierstore_error(void) {
	const char *message = pthread_getspecific(message_key);
	return message ? message : "";
}

int64_t tierstore_error_needed(void) { return needed_budget; }

void tierstore_free(char *json) { free(json); }

#define ENTRY(name, parameters, call) \
	tierstore_status tierstore_##name parameters { return forked ? refuse_fork() : call; }

ENTRY(resume, (tierstore_handle pending, int64_t timeout_ms), goResume(pending, timeout_ms))
ENTRY(cancel, (tierstore_handle pending), goCancel(pending))

ENTRY(open, (const char *options, tierstore_store *store), goOpen(options, store))
ENTRY(connect, (const char *socket, tierstore_store *store), goConnect(socket, NULL, store))
ENTRY(connect_to, (const char *socket, const char *device, tierstore_store *store), goConnect(socket, device, store))
ENTRY(on, (tierstore_store store, const char *device, tierstore_store *view), goOn(store, device, view))
ENTRY(close, (tierstore_store store), goClose(store))
ENTRY(store_info, (tierstore_store store, char **json), goStoreInfo(store, json))
ENTRY(stats, (tierstore_store store, char **json), goStats(store, json))
ENTRY(budget, (tierstore_store store, tierstore_wait *wait, int64_t *bytes), goBudget(store, wait, bytes))
ENTRY(set_budget, (tierstore_store store, const char *options, tierstore_wait *wait), goSetBudget(store, options, wait))
ENTRY(drop, (tierstore_handle handle), goDrop(handle))

ENTRY(inspect, (const char *path, tierstore_wait *wait, char **json), goInspect(path, wait, json))
ENTRY(load, (tierstore_store store, const char *path, const char *options, tierstore_wait *wait, tierstore_model *model),
	goLoad(store, path, options, wait, model))
ENTRY(unload, (tierstore_model model, tierstore_wait *wait), goUnload(model, wait))
ENTRY(model_info, (tierstore_model model, char **json), goModelInfo(model, json))
ENTRY(pin, (tierstore_model model, const_string *groups, size_t count, tierstore_wait *wait), goPin(model, groups, count, wait))
ENTRY(unpin, (tierstore_model model, const_string *groups, size_t count), goUnpin(model, groups, count))
ENTRY(sleep, (tierstore_model model, const char *tier, tierstore_wait *wait), goSleep(model, tier, wait))
ENTRY(wake, (tierstore_model model, tierstore_wait *wait), goWake(model, wait))
ENTRY(pack, (tierstore_model model, tierstore_wait *wait), goPack(model, wait))
ENTRY(pull, (tierstore_model model, tierstore_wait *wait), goPull(model, wait))
ENTRY(save_files, (tierstore_model model, const char *folder, const_string *patterns, size_t count, tierstore_wait *wait),
	goSaveFiles(model, folder, patterns, count, wait))
ENTRY(set_priority, (tierstore_model model, int32_t priority), goSetPriority(model, priority))

ENTRY(consumer_open, (tierstore_store store, uintptr_t stream, tierstore_consumer *consumer), goConsumerOpen(store, stream, consumer))
ENTRY(consumer_close, (tierstore_consumer consumer), goConsumerClose(consumer))
ENTRY(sync, (tierstore_consumer consumer, tierstore_wait *wait), goSync(consumer, wait))
ENTRY(prefetch, (tierstore_consumer consumer, tierstore_model model, const_string *groups, size_t count),
	goPrefetch(consumer, model, groups, count))
ENTRY(copy, (tierstore_consumer consumer, tierstore_model model, const_target *targets, size_t count, tierstore_wait *wait),
	goCopy(consumer, model, targets, count, wait))

ENTRY(acquire, (tierstore_consumer consumer, tierstore_model model, const_string *groups, size_t count, tierstore_wait *wait, tierstore_lease *lease),
	goAcquire(consumer, model, groups, count, wait, lease))
ENTRY(release, (tierstore_lease lease), goRelease(lease))
ENTRY(address, (tierstore_lease lease, const char *tensor, uintptr_t *address, int64_t *bytes), goAddress(lease, tensor, address, bytes))
ENTRY(addresses, (tierstore_lease lease, uintptr_t *addresses, size_t capacity, size_t *count), goAddresses(lease, addresses, capacity, count))
ENTRY(lease_info, (tierstore_lease lease, char **json), goLeaseInfo(lease, json))
ENTRY(share, (tierstore_lease lease, uintptr_t stream, tierstore_lease *shared), goShare(lease, stream, shared))

ENTRY(schedule_open, (tierstore_consumer consumer, tierstore_model model, const char *options, tierstore_wait *wait, tierstore_schedule *schedule),
	goScheduleOpen(consumer, model, options, wait, schedule))
ENTRY(schedule_info, (tierstore_schedule schedule, char **json), goScheduleInfo(schedule, json))
ENTRY(step, (tierstore_schedule schedule, uintptr_t stream, int32_t step), goStep(schedule, stream, step))
ENTRY(join, (tierstore_schedule schedule), goJoin(schedule))
ENTRY(schedule_close, (tierstore_schedule schedule), goScheduleClose(schedule))

ENTRY(table_open, (tierstore_consumer consumer, tierstore_model model, const char *options, tierstore_wait *wait, tierstore_table *table),
	goTableOpen(consumer, model, options, wait, table))
ENTRY(table_info, (tierstore_table table, char **json), goTableInfo(table, json))
ENTRY(waves, (tierstore_table table, int32_t layer, int64_t choices, int32_t *waves), goWaves(table, layer, choices, waves))
ENTRY(fetch, (tierstore_table table, uintptr_t stream, int32_t layer, int32_t wave, const_choices *choices), goFetch(table, stream, layer, wave, choices))
ENTRY(table_close, (tierstore_table table), goTableClose(table))

ENTRY(publish, (tierstore_consumer consumer, const char *key, const_weight *weights, size_t count, tierstore_wait *wait, tierstore_model *model),
	goPublish(consumer, key, weights, count, wait, model))
ENTRY(find, (tierstore_store store, const char *key, const char *options, tierstore_wait *wait, tierstore_model *model),
	goFind(store, key, options, wait, model))
ENTRY(draft_begin, (tierstore_consumer consumer, const char *key, const char *tensors, tierstore_wait *wait, tierstore_draft *draft),
	goDraftBegin(consumer, key, tensors, wait, draft))
ENTRY(draft_write, (tierstore_draft draft, const char *tensor, int64_t offset, const_buffer *piece, tierstore_wait *wait),
	goDraftWrite(draft, tensor, offset, piece, wait))
ENTRY(draft_commit, (tierstore_draft draft, tierstore_wait *wait), goDraftCommit(draft, wait))
ENTRY(draft_close, (tierstore_draft draft), goDraftClose(draft))
