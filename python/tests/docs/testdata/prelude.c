// What the manual's C uses without defining it. block.h is the block under test.
#include <stdio.h>
#include <tierstore.h>

tierstore_store store;
tierstore_model model;
tierstore_consumer consumer;
tierstore_lease lease;
void *stream;
uintptr_t address;
int64_t bytes;
const char *groups[] = {"layers.0", "layers.1"};
size_t count = 2;
int stopping;

void launch(void *on, uintptr_t weights) {}

int main(int argc, char **argv) {
	tierstore_open(NULL, &store);
	tierstore_load(store, argv[1], NULL, NULL, &model);
	tierstore_consumer_open(store, 0, &consumer);
#include "block.h"
	// The blocks check no status, but a failed call leaves its message.
	fputs(tierstore_error(), stderr);
	return *tierstore_error() != '\0';
}
