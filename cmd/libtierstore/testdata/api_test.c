// Tests what only a C caller can do: bad handles, NULL pointers, threads and forks.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tierstore.h>

#define REQUIRE(condition) require(condition, #condition, __LINE__)
#define OK(call) REQUIRE((call) == TIERSTORE_OK)
#define FAILS(call, code, words) REQUIRE((call) == TIERSTORE_ERR_##code && strstr(tierstore_error(), words))

static void require(int holds, const char *condition, int line) {
	if (holds) return;
	fprintf(stderr, "line %d: %s\nthe latest error: %s\n", line, condition, tierstore_error());
	exit(1);
}

// The budget holds one layer.
enum { LAYER = 1 << 20 };
static char layers[2][LAYER];
static const char *const names[] = {"layers.0", "layers.1"};
static const char *const tensors[] = {"layers.0.w", "layers.1.w"};
static const int64_t shape[] = {LAYER};

static tierstore_store store;
static tierstore_consumer consumer;
static tierstore_model model;

static void set_up(void) {
	OK(tierstore_open("{\"device\": \"none\", \"ram\": \"1.5MiB\"}", &store));
	OK(tierstore_consumer_open(store, 0, &consumer));
	tierstore_weight weights[2];
	for (int i = 0; i < 2; i++) {
		memset(layers[i], 'a' + i, LAYER);
		weights[i] = (tierstore_weight){tensors[i], "U8", shape, 1, {.host = layers[i], .bytes = LAYER}};
	}
	OK(tierstore_publish(consumer, "layers", weights, 2, NULL, &model));
}

static void test_options(void) {
	tierstore_store other = 0;
	FAILS(tierstore_open("{\"vrom\": 1}", &other), ARGUMENT, "vrom");
	FAILS(tierstore_open("{\"ram\": \"lots\"}", &other), ARGUMENT, "lots");
	FAILS(tierstore_open("{\"ram\": 0}", &other), ARGUMENT, "zero");
	FAILS(tierstore_open("{\"reads\": \"fast\"}", &other), ARGUMENT, "nomap");
	FAILS(tierstore_open("{} {}", &other), ARGUMENT, "follows");
	FAILS(tierstore_open("{\"device\": \"cuda:99\"}", &other), DEVICE, "cuda");
	REQUIRE(other == 0);
	REQUIRE(strcmp(tierstore_version(), TIERSTORE_VERSION) == 0);
}

static void test_null(void) {
	tierstore_handle out;
	tierstore_lease lease;
	const char *no_name = NULL;
	FAILS(tierstore_open(NULL, NULL), ARGUMENT, "store is NULL");
	FAILS(tierstore_stats(store, NULL), ARGUMENT, "json is NULL");
	FAILS(tierstore_load(store, NULL, NULL, NULL, &out), ARGUMENT, "path is NULL");
	FAILS(tierstore_find(store, "layers", NULL, NULL, NULL), ARGUMENT, "model is NULL");
	FAILS(tierstore_sleep(model, NULL, NULL), ARGUMENT, "nvme");
	FAILS(tierstore_acquire(consumer, model, NULL, 1, NULL, &out), ARGUMENT, "groups is NULL");
	FAILS(tierstore_acquire(consumer, model, &no_name, 1, NULL, &out), ARGUMENT, "groups[0] is NULL");
	FAILS(tierstore_acquire(consumer, model, names, (size_t)-1, NULL, &out), ARGUMENT, "elements");
	FAILS(tierstore_acquire(consumer, model, names, 1, NULL, NULL), ARGUMENT, "lease is NULL");
	FAILS(tierstore_copy(consumer, model, &(tierstore_target){.tensor = tensors[0], .buffer.bytes = LAYER}, 1, NULL), ARGUMENT, "host or device");
	FAILS(tierstore_publish(consumer, "k", &(tierstore_weight){"w", "U8", NULL, 1, {0}}, 1, NULL, &out), ARGUMENT, "shape is NULL");
	FAILS(tierstore_publish(consumer, "k", &(tierstore_weight){"w", "U8", shape, 1, {.device = (uintptr_t)layers, .bytes = 1}}, 1, NULL, &out),
		ARGUMENT, "its buffer has 1");
	OK(tierstore_acquire(consumer, model, names, 1, NULL, &lease));
	FAILS(tierstore_address(lease, tensors[0], NULL, NULL), ARGUMENT, "address is NULL");
	FAILS(tierstore_addresses(lease, NULL, 0, NULL), ARGUMENT, "count is NULL");
	OK(tierstore_release(lease));
}

static void test_handles(void) {
	tierstore_lease first, second;
	OK(tierstore_acquire(consumer, model, names, 1, NULL, &first));
	OK(tierstore_release(first));
	OK(tierstore_acquire(consumer, model, names, 1, NULL, &second));
	FAILS(tierstore_release(first), CLOSED, "lease");
	FAILS(tierstore_release(model), ARGUMENT, "is a model, not a lease");
	FAILS(tierstore_release(0), ARGUMENT, "no lease");
	FAILS(tierstore_drop(second + 1), ARGUMENT, "no handle");
	FAILS(tierstore_consumer_close(consumer), LEASED, "layers.0");
	FAILS(tierstore_unload(model, NULL), LEASED, "layers.0");
	OK(tierstore_release(second));
	FAILS(tierstore_acquire(consumer, model, names, 2, NULL, &first), TOO_LARGE, "never fit");
	REQUIRE(tierstore_error_needed() == 2 * LAYER);
}

static void test_waiting(void) {
	tierstore_consumer other;
	tierstore_lease held, shared, wanted = 0;
	OK(tierstore_consumer_open(store, 0, &other));
	OK(tierstore_acquire(other, model, names, 1, NULL, &held));
	OK(tierstore_share(held, 0, &shared));
	OK(tierstore_release(held));

	tierstore_wait wait = {.timeout_ms = 0};
	REQUIRE(tierstore_acquire(consumer, model, names + 1, 1, &wait, &wanted) == TIERSTORE_WAITING);
	REQUIRE(tierstore_resume(wait.pending, 1) == TIERSTORE_WAITING);
	FAILS(tierstore_cancel(wait.pending), CANCELLED, "cancel");
	FAILS(tierstore_resume(wait.pending, 0), CLOSED, "pending call");
	REQUIRE(wanted == 0);

	REQUIRE(tierstore_acquire(consumer, model, names + 1, 1, &wait, &wanted) == TIERSTORE_WAITING);
	OK(tierstore_drop(other));
	OK(tierstore_release(shared));
	OK(tierstore_resume(wait.pending, -1));
	OK(tierstore_release(wanted));
}

static void *work(void *seed) {
	tierstore_consumer own;
	OK(tierstore_consumer_open(store, 0, &own));
	for (uintptr_t i = 0; i < 200; i++) {
		int layer = (i / 40 + (uintptr_t)seed) % 2;
		tierstore_lease lease;
		uintptr_t address;
		int64_t bytes;
		OK(tierstore_acquire(own, model, names + layer, 1, &(tierstore_wait){.timeout_ms = 60000}, &lease));
		OK(tierstore_address(lease, tensors[layer], &address, &bytes));
		REQUIRE(bytes == LAYER && memcmp((void *)address, layers[layer], LAYER) == 0);
		OK(tierstore_release(lease));
	}
	REQUIRE(*tierstore_error() == 0); // other threads' failures are their own
	OK(tierstore_consumer_close(own));
	return NULL;
}

static void test_threads(void) {
	pthread_t threads[4];
	for (uintptr_t i = 0; i < 4; i++) REQUIRE(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
	for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
}

static void test_fork(void) {
	pid_t child = fork();
	if (child == 0) {
		tierstore_store other;
		FAILS(tierstore_open(NULL, &other), FORK, "forked");
		FAILS(tierstore_drop(model), FORK, "forked");
		_exit(0);
	}
	int status;
	REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static int info_has(tierstore_store of, const char *words) {
	char *json;
	OK(tierstore_store_info(of, &json));
	int found = strstr(json, words) != NULL;
	tierstore_free(json);
	return found;
}

static void test_views(void) {
	tierstore_store whole, view, other;
	tierstore_consumer first, second;
	tierstore_model placed;
	tierstore_lease lease;
	int64_t budget;
	OK(tierstore_open("{\"device\": \"sim:0,sim:1\", \"vram\": \"8MiB\", \"ram\": \"32MiB\"}", &whole));
	REQUIRE(info_has(whole, "\"devices\":[\"sim:0\",\"sim:1\"]"));
	FAILS(tierstore_on(whole, "sim:2", &view), DEVICE, "sim:0,sim:1");
	FAILS(tierstore_on(whole, NULL, &view), ARGUMENT, "device is NULL");
	OK(tierstore_on(whole, "sim:1", &view));
	REQUIRE(info_has(view, "\"device\":\"sim:1\""));
	OK(tierstore_set_budget(view, "{\"vram\": \"4MiB\"}", NULL));
	OK(tierstore_budget(whole, NULL, &budget));
	REQUIRE(budget == 8 << 20);

	OK(tierstore_find(view, "layers", NULL, NULL, &placed));
	OK(tierstore_consumer_open(whole, 0, &first));
	OK(tierstore_consumer_open(view, 0, &second));
	REQUIRE(tierstore_acquire(first, placed, names, 1, NULL, &lease) != TIERSTORE_OK);
	OK(tierstore_on(view, "sim:0", &other));
	OK(tierstore_drop(view));
	OK(tierstore_acquire(second, placed, names, 1, NULL, &lease));
	FAILS(tierstore_close(other), LEASED, "layers.0");
	OK(tierstore_release(lease));
	OK(tierstore_close(other));
	FAILS(tierstore_budget(whole, NULL, &budget), CLOSED, "store");
	FAILS(tierstore_sync(second, NULL), CLOSED, "consumer");
}

// Returns the number after a key, in the first place that follows the words.
static uintptr_t number_after(const char *json, const char *words, const char *key) {
	const char *at = strstr(json, words);
	REQUIRE(at && (at = strstr(at, key)));
	return strtoull(at + strlen(key), NULL, 10);
}

// The simulator's memory is the host's, so a turn can be read once the stream has reached it.
static void check_pass(tierstore_consumer on, tierstore_schedule schedule, const uintptr_t *addresses) {
	for (int step = 0; step < 2; step++) {
		OK(tierstore_step(schedule, 0, step));
		OK(tierstore_sync(on, NULL));
		REQUIRE(memcmp((void *)addresses[1 - step], layers[1 - step], LAYER) == 0);
	}
	OK(tierstore_join(schedule));
}

static void test_schedule(void) {
	tierstore_store sim;
	tierstore_consumer on;
	tierstore_model found;
	tierstore_schedule schedule;
	tierstore_lease lease;
	char *json;
	OK(tierstore_open("{\"device\": \"sim\", \"vram\": \"1.5MiB\", \"ram\": \"16MiB\"}", &sim));
	OK(tierstore_find(sim, "layers", NULL, NULL, &found));
	OK(tierstore_consumer_open(sim, 0, &on));
	FAILS(tierstore_schedule_open(on, found, NULL, NULL, NULL), ARGUMENT, "schedule is NULL");
	FAILS(tierstore_schedule_open(on, found, "{\"odrer\": []}", NULL, &schedule), ARGUMENT, "odrer");
	FAILS(tierstore_schedule_open(on, found, "{\"order\": [\"layers.2\"]}", NULL, &schedule), NOT_FOUND, "layers.2");
	FAILS(tierstore_schedule_open(on, found, "{\"vram\": \"512KiB\"}", NULL, &schedule), TOO_LARGE, "use leases");
	REQUIRE(tierstore_error_needed() == LAYER);

	OK(tierstore_schedule_open(on, found, "{\"order\": [\"layers.1\", \"layers.0\"]}", NULL, &schedule));
	FAILS(tierstore_schedule_info(schedule, NULL), ARGUMENT, "json is NULL");
	OK(tierstore_schedule_info(schedule, &json));
	REQUIRE(strstr(json, "\"order\":[\"layers.1\",\"layers.0\"]") != NULL);
	REQUIRE(number_after(json, "\"status\"", "\"link_bytes\":") == 2 * LAYER);
	uintptr_t addresses[2];
	for (int i = 0; i < 2; i++) addresses[i] = number_after(json, tensors[i], "\"address\":");
	tierstore_free(json);

	FAILS(tierstore_step(schedule, 0, 1), ARGUMENT, "out of turn");
	FAILS(tierstore_step(schedule, 0, -1), ARGUMENT, "no step -1");
	FAILS(tierstore_step(found, 0, 0), ARGUMENT, "is a model, not a schedule");
	check_pass(on, schedule, addresses);
	OK(tierstore_step(schedule, 0, 0)); // abandoned
	check_pass(on, schedule, addresses);
	FAILS(tierstore_acquire(on, found, names, 1, NULL, &lease), BUSY, "schedule");
	FAILS(tierstore_unload(found, NULL), LEASED, "schedule");

	OK(tierstore_sleep(schedule, "ram", NULL));
	FAILS(tierstore_step(schedule, 0, 0), ARGUMENT, "asleep");
	OK(tierstore_acquire(on, found, names, 1, NULL, &lease));
	OK(tierstore_release(lease));
	OK(tierstore_wake(schedule, NULL));
	check_pass(on, schedule, addresses);
	OK(tierstore_schedule_close(schedule));
	FAILS(tierstore_join(schedule), CLOSED, "schedule");

	OK(tierstore_schedule_open(on, found, "{\"yield\": true}", NULL, &schedule));
	OK(tierstore_acquire(on, found, names, 1, NULL, &lease));
	OK(tierstore_release(lease));
	FAILS(tierstore_step(schedule, 0, 0), CLOSED, "made way");
	OK(tierstore_drop(schedule));
	OK(tierstore_close(sim));
}

enum { EXPERTS = 4, EXPERT = 1 << 18 };

// Routes through all waves, of which exactly one must give each expert a slot that holds it.
static void check_routing(tierstore_consumer on, tierstore_table table, uintptr_t stack, const int64_t *chosen, int count) {
	int64_t slots[8];
	int32_t waves, times[8] = {0};
	OK(tierstore_waves(table, 0, count, &waves));
	for (int wave = 0; wave < waves; wave++) {
		OK(tierstore_fetch(table, 0, 0, wave, &(tierstore_choices){(uintptr_t)chosen, (uintptr_t)slots, count, .wide = 1}));
		OK(tierstore_sync(on, NULL));
		for (int i = 0; i < count; i++) {
			if (slots[i] < 0) continue;
			const char *slot = (const char *)stack + slots[i] * EXPERT;
			REQUIRE(slot[0] == 'A' + chosen[i] && memcmp(slot, slot + 1, EXPERT - 1) == 0);
			times[i]++;
		}
	}
	for (int i = 0; i < count; i++) REQUIRE(times[i] == (chosen[i] >= 0 && chosen[i] < EXPERTS));
	OK(tierstore_join(table));
}

static tierstore_model publish_mixture(tierstore_consumer on) {
	static char experts[EXPERTS][EXPERT], labels[EXPERTS][32];
	static const int64_t length[] = {EXPERT};
	tierstore_weight weights[EXPERTS];
	tierstore_model mixture;
	for (int e = 0; e < EXPERTS; e++) {
		memset(experts[e], 'A' + e, EXPERT);
		snprintf(labels[e], sizeof labels[e], "layers.0.experts.%d.w", e);
		weights[e] = (tierstore_weight){labels[e], "U8", length, 1, {.host = experts[e], .bytes = EXPERT}};
	}
	OK(tierstore_publish(on, "mixture", weights, EXPERTS, NULL, &mixture));
	return mixture;
}

static void test_table(void) {
	tierstore_store sim;
	tierstore_consumer on;
	tierstore_table table;
	tierstore_lease lease;
	int32_t waves;
	char *json;
	const char *expert = "layers.0.experts.1";
	const int64_t token[] = {3, -1}, prompt[] = {2, 0, 3, 1, 2, -1}, stray[] = {EXPERTS, 1};
	const tierstore_choices none = {0};
	OK(tierstore_open("{\"device\": \"sim\", \"vram\": \"640KiB\", \"ram\": \"16MiB\"}", &sim));
	OK(tierstore_consumer_open(sim, 0, &on));
	tierstore_model mixture = publish_mixture(on);
	FAILS(tierstore_table_open(consumer, model, NULL, NULL, &table), ARGUMENT, "use leases");
	FAILS(tierstore_table_open(on, mixture, NULL, NULL, NULL), ARGUMENT, "table is NULL");
	FAILS(tierstore_table_open(on, mixture, "{\"solts\": 2}", NULL, &table), ARGUMENT, "solts");
	FAILS(tierstore_table_open(on, mixture, "{\"layers\": [{\"experts\": [\"absent\"]}]}", NULL, &table), NOT_FOUND, "absent");
	FAILS(tierstore_table_open(on, mixture, "{\"vram\": \"256KiB\"}", NULL, &table), TOO_LARGE, "use leases");
	REQUIRE(tierstore_error_needed() > 2 * EXPERT);

	OK(tierstore_table_open(on, mixture, NULL, NULL, &table));
	FAILS(tierstore_table_info(table, NULL), ARGUMENT, "json is NULL");
	OK(tierstore_table_info(table, &json));
	REQUIRE(number_after(json, "\"layers\"", "\"experts\":") == EXPERTS && number_after(json, "\"layers\"", "\"slots\":") == 2);
	uintptr_t stack = number_after(json, "\"stacks\"", "\"address\":");
	const int32_t *map = (const int32_t *)number_after(json, "\"layers\"", "\"map\":");
	tierstore_free(json);

	FAILS(tierstore_waves(table, 0, 1, NULL), ARGUMENT, "waves is NULL");
	FAILS(tierstore_waves(table, 1, 1, &waves), ARGUMENT, "no layer 1");
	FAILS(tierstore_fetch(table, 0, 0, 0, NULL), ARGUMENT, "choices is NULL");
	FAILS(tierstore_fetch(table, 0, 0, 0, &(tierstore_choices){.count = 1}), ARGUMENT, "no address");
	FAILS(tierstore_fetch(table, 0, 0, 1, &none), ARGUMENT, "no wave 1");
	FAILS(tierstore_fetch(mixture, 0, 0, 0, &none), ARGUMENT, "is a model, not a table");
	check_routing(on, table, stack, token, 2);
	REQUIRE(map[3] >= 0 && map[0] == -1);
	check_routing(on, table, stack, prompt, 6);
	check_routing(on, table, stack, stray, 2);
	FAILS(tierstore_fetch(table, 0, 0, 0, &none), ARGUMENT, "name no expert");
	FAILS(tierstore_acquire(on, mixture, &expert, 1, NULL, &lease), BUSY, "expert table");
	FAILS(tierstore_unload(mixture, NULL), LEASED, "expert table");

	OK(tierstore_sleep(table, "ram", NULL));
	FAILS(tierstore_fetch(table, 0, 0, 0, &none), ARGUMENT, "asleep");
	OK(tierstore_wake(table, NULL));
	check_routing(on, table, stack, prompt, 6);
	OK(tierstore_table_close(table));
	FAILS(tierstore_fetch(table, 0, 0, 0, &none), CLOSED, "table");

	OK(tierstore_table_open(on, mixture, "{\"yield\": true}", NULL, &table));
	OK(tierstore_acquire(on, mixture, &expert, 1, NULL, &lease));
	OK(tierstore_release(lease));
	FAILS(tierstore_fetch(table, 0, 0, 0, &none), CLOSED, "made way");
	OK(tierstore_drop(table));
	OK(tierstore_close(sim));
}

static void test_close(void) {
	tierstore_lease lease;
	char *json;
	OK(tierstore_acquire(consumer, model, names, 1, NULL, &lease));
	FAILS(tierstore_close(store), LEASED, "layers.0");
	OK(tierstore_drop(store));
	OK(tierstore_lease_info(lease, &json));
	REQUIRE(strstr(json, "\"layers.0.w\"") != NULL);
	tierstore_free(json);
	OK(tierstore_release(lease));
	FAILS(tierstore_model_info(model, &json), CLOSED, "model");
}

int main(void) {
	alarm(120);
	set_up();
	test_options();
	test_null();
	test_handles();
	test_waiting();
	test_threads();
	test_fork();
	test_views();
	test_schedule();
	test_table();
	test_close();
	puts("ok");
}
