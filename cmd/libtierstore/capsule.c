// DLPack capsules for the Python package; no part of tierstore.h. Deleters run on
// any thread, with an exception pending, and while the interpreter shuts down, so
// they cannot be Python callbacks.
#include <stdbool.h>

#include "bridge.h"

// Python's stable ABI. Weak, so that the library loads without Python.
#define WEAK __attribute__((weak))
WEAK void *PyCapsule_New(void *pointer, const char *name, void (*destructor)(void *capsule));
WEAK int PyCapsule_IsValid(void *capsule, const char *name);
WEAK void *PyCapsule_GetPointer(void *capsule, const char *name);
WEAK void *PyErr_NoMemory(void);

// The layouts of DLPack's DLTensor, DLManagedTensor and DLManagedTensorVersioned.
struct tensor {
	void *data;
	int32_t device_type, device_id;
	int32_t rank;
	uint8_t code, bits;
	uint16_t lanes;
	int64_t *shape, *strides;
	uint64_t byte_offset;
};

struct legacy {
	struct tensor tensor;
	void *context;
	void (*deleter)(void *self);
};

struct versioned {
	uint32_t major, minor;
	void *context;
	void (*deleter)(void *self);
	uint64_t flags;
	struct tensor tensor;
};

enum { READ_ONLY = 1 };

struct export {
	union {
		struct legacy legacy;
		struct versioned versioned;
	};
	tierstore_lease lease;
	int64_t shape_and_strides[];
};

static void delete_export(void *self) {
	tierstore_lease lease = ((struct export *)self)->lease;
	free(self);
	if (lease) tierstore_drop(lease);
}

// A consumer renames the capsule, and then answers for calling the deleter.
static void delete_unused(void *capsule) {
	static const char *const names[] = {"dltensor", "dltensor_versioned"};
	for (int i = 0; i < 2; i++) {
		if (PyCapsule_IsValid(capsule, names[i])) delete_export(PyCapsule_GetPointer(capsule, names[i]));
	}
}

// Returns a capsule for contiguous memory. It takes over *lease, if there is one,
// and zeroes it. The caller holds the GIL.
void *tierstore_python_capsule(tierstore_lease *lease, void *data, int32_t device_type, int32_t device_id,
	uint8_t code, uint8_t bits, const int64_t *shape, int32_t rank, bool versioned) {
	struct export *e = calloc(1, sizeof *e + 2 * rank * sizeof *shape);
	if (!e) return PyErr_NoMemory();

	struct tensor t = {data, device_type, device_id, rank, code, bits, 1, e->shape_and_strides, e->shape_and_strides + rank, 0};
	uint64_t stride = 1;
	for (int32_t i = rank - 1; i >= 0; i--) {
		t.shape[i] = shape[i];
		t.strides[i] = stride;
		stride *= shape[i] ? shape[i] : 1;
	}
	if (versioned) {
		e->versioned = (struct versioned){1, 1, NULL, delete_export, READ_ONLY, t};
	} else {
		e->legacy = (struct legacy){t, NULL, delete_export};
	}

	void *capsule = PyCapsule_New(e, versioned ? "dltensor_versioned" : "dltensor", delete_unused);
	if (!capsule) {
		free(e);
	} else if (lease) {
		e->lease = *lease;
		*lease = 0;
	}
	return capsule;
}
