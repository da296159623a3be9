#define _GNU_SOURCE
#include "nofork.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// A range of addresses, or a descriptor and the file that it led to.
typedef struct {
	uintptr_t key;
	size_t size;
	dev_t device;
	ino_t inode;
} entry;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; // held across a fork
static void *ranges, *descriptors;                        // trees of entries

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static int by_key(const void *a, const void *b) {
	uintptr_t x = ((const entry *)a)->key, y = ((const entry *)b)->key;
	return (x > y) - (x < y);
}

static void drop(void **tree, uintptr_t key) {
	entry **found = tfind(&(entry){.key = key}, tree, by_key);
	if (found) {
		entry *e = *found;
		tdelete(e, tree, by_key);
		free(e);
	}
}

static void put(void **tree, entry value) {
	entry *e = malloc(sizeof *e);
	if (!e)
		abort(); // as Go does when its own heap cannot grow
	*e = value;
	lock();
	drop(tree, e->key);
	if (!tsearch(e, tree, by_key))
		abort();
	unlock();
}

static void seal_range(const void *node, VISIT visit, int depth) {
	(void)depth;
	const entry *e = *(entry *const *)node;
	if (visit != postorder && visit != leaf)
		return;
	// Mapping over it also lets go of the memory, but fails at vm.max_map_count.
	if (mmap((void *)e->key, e->size, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == MAP_FAILED)
		mprotect((void *)e->key, e->size, PROT_NONE);
}

static void close_descriptor(const void *node, VISIT visit, int depth) {
	(void)depth;
	const entry *e = *(entry *const *)node;
	struct stat now;
	if (visit != postorder && visit != leaf)
		return;
	if (fstat((int)e->key, &now) == 0 && now.st_dev == e->device && now.st_ino == e->inode)
		close((int)e->key);
}

static void in_child(void) {
	twalk(ranges, seal_range);
	twalk(descriptors, close_descriptor);
	ranges = descriptors = NULL; // a grandchild has nothing more to lose
	unlock();
}

void nofork_install(void) { pthread_atfork(lock, unlock, in_child); }

void nofork_memory(uintptr_t at, size_t size) { put(&ranges, (entry){.key = at, .size = size}); }

void nofork_forget_memory(uintptr_t at) {
	lock();
	drop(&ranges, at);
	unlock();
}

void nofork_descriptor(int fd) {
	struct stat file;
	if (fstat(fd, &file) == 0)
		put(&descriptors, (entry){.key = fd, .device = file.st_dev, .inode = file.st_ino});
}
