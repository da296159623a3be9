// Streams a checkpoint's groups through a store, then publishes a tensor of its own.
//
//     example PATH GROUP...
//
// It runs on the CPU, so that it can read what it leases. On a GPU, pass your
// cudaStream_t to tierstore_consumer_open() and the addresses to your kernels.
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include <tierstore.h>

static volatile sig_atomic_t interrupted;

static void interrupt(int signal) { interrupted = signal; }

static void check(tierstore_status status) {
	if (status == TIERSTORE_OK) return;
	fprintf(stderr, "example: %s\n", tierstore_error());
	exit(1);
}

// Waits for the lease in steps, so that Ctrl-C can end the wait.
static tierstore_lease acquire(tierstore_consumer consumer, tierstore_model model, const char *group) {
	tierstore_lease lease;
	tierstore_wait wait = {.timeout_ms = 50};
	tierstore_status status = tierstore_acquire(consumer, model, &group, 1, &wait, &lease);
	while (status == TIERSTORE_WAITING) {
		status = interrupted ? tierstore_cancel(wait.pending) : tierstore_resume(wait.pending, 50);
	}
	check(status);
	return lease;
}

static void stream(tierstore_store store, tierstore_consumer consumer, const char *path, char **groups) {
	tierstore_model model;
	check(tierstore_load(store, path, NULL, NULL, &model));
	for (; *groups && !interrupted; groups++) {
		tierstore_lease lease = acquire(consumer, model, *groups);
		uintptr_t first = 0;
		size_t count;
		check(tierstore_addresses(lease, &first, 1, &count));
		printf("%s: %zu tensors, the first at 0x%" PRIxPTR "\n", *groups, count, first);
		check(tierstore_release(lease));
	}
	check(tierstore_unload(model, NULL));
}

// Makes the weights only if no earlier run has.
static tierstore_model find_or_publish(tierstore_store store, tierstore_consumer consumer) {
	const char *key = "example/scales/v1";
	tierstore_model model;
	tierstore_status status = tierstore_find(store, key, NULL, NULL, &model);
	if (status == TIERSTORE_ERR_NOT_FOUND) {
		float scales[] = {0.5f, 1, 2, 4};
		const int64_t shape[] = {4};
		tierstore_weight weight = {"layers.0.scales", "F32", shape, 1, {.host = scales, .bytes = sizeof scales}};
		status = tierstore_publish(consumer, key, &weight, 1, NULL, &model);
		puts("published the scales");
	}
	check(status);
	return model;
}

int main(int argc, char **argv) {
	if (argc < 3) {
		fputs("usage: example PATH GROUP...\n`tierctl inspect PATH` lists the groups.\n", stderr);
		return 2;
	}
	// Every handler needs SA_ONSTACK, since a signal may arrive on one of the library's threads.
	sigaction(SIGINT, &(struct sigaction){.sa_handler = interrupt, .sa_flags = SA_ONSTACK}, NULL);

	tierstore_store store;
	tierstore_consumer consumer;
	check(tierstore_open("{\"device\": \"none\", \"ram\": \"50%\"}", &store));
	check(tierstore_consumer_open(store, 0, &consumer));
	stream(store, consumer, argv[1], argv + 2);

	tierstore_lease lease = acquire(consumer, find_or_publish(store, consumer), "layers.0");
	uintptr_t address;
	int64_t bytes;
	check(tierstore_address(lease, "layers.0.scales", &address, &bytes));
	printf("the last scale is %g\n", ((const float *)address)[bytes / sizeof(float) - 1]);
	check(tierstore_release(lease));

	check(tierstore_close(store));
	return 0;
}
