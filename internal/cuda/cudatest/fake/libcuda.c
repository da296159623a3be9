// A CUDA driver with two devices that does no work and follows a script.
// Functions declare only the leading parameters that they use.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum { DEVICES = 2, FIRST_CONTEXT = 0x1000, MAX_CALLS = 1024, MAX_DEPTH = 16, ILLEGAL_STATE = 401 };
enum { PER_THREAD_STREAM = 2, CAPTURING_STREAM = 0xCA97 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
	char name[64];
	int device, result;
} script[MAX_CALLS];
static int scripted, consumed;
static char complaint[256];

static _Thread_local uintptr_t contexts[MAX_DEPTH]; // a stack, with none at the bottom
static _Thread_local int depth, capture_mode;

int fake_expect(const char *name, int device, int result) {
	pthread_mutex_lock(&lock);
	int fits = scripted < MAX_CALLS;
	if (fits) {
		snprintf(script[scripted].name, sizeof script->name, "%s", name);
		script[scripted].device = device;
		script[scripted++].result = result;
	}
	pthread_mutex_unlock(&lock);
	return fits;
}

int fake_remaining(char *first_complaint, size_t size) {
	pthread_mutex_lock(&lock);
	int remaining = scripted - consumed;
	snprintf(first_complaint, size, "%s", complaint);
	pthread_mutex_unlock(&lock);
	return remaining;
}

// fake_thread gives the calling thread one context, and returns the capture mode that it had.
int fake_thread(uintptr_t context, int mode) {
	int old = capture_mode;
	contexts[depth = 0] = context;
	capture_mode = mode;
	return old;
}

static int device_of(uintptr_t context) {
	return context - FIRST_CONTEXT < DEVICES ? (int)(context - FIRST_CONTEXT) : -1;
}

// consume returns the scripted result. After a call out of order, all fail.
static int consume(const char *name, int device) {
	int result = ILLEGAL_STATE;
	pthread_mutex_lock(&lock);
	if (!*complaint) {
		if (consumed == scripted)
			snprintf(complaint, sizeof complaint, "call %d is %s on device %d, after the script's end",
				 consumed + 1, name, device);
		else if (strcmp(script[consumed].name, name) != 0 || script[consumed].device != device)
			snprintf(complaint, sizeof complaint, "call %d is %s on device %d, want %.63s on device %d",
				 consumed + 1, name, device, script[consumed].name, script[consumed].device);
		else
			result = script[consumed++].result;
	}
	pthread_mutex_unlock(&lock);
	return result;
}

// Questions about the driver and its devices are answered without the script.

int cuInit(void) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = DEVICES, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char *name, int size) { return snprintf(name, size, "scripted device"), 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 1 + device, 16), 0; }
int cuCtxGetCurrent(uintptr_t *context) { return *context = contexts[depth], 0; }
int cuGetErrorString(int code, const char **text) { return (void)code, *text = "scripted failure", 0; }

int cuGetErrorName(int code, const char **name) {
	static _Thread_local char text[32];
	snprintf(text, sizeof text, "code %d", code);
	*name = text;
	return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) {
	enum { INTEGRATED = 18 };
	*value = attribute != INTEGRATED;
	return 0;
}

// The rest follow the script. A call that fails has no effect.

#define IN_CURRENT consume(__func__, device_of(contexts[depth]))

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
	*context = FIRST_CONTEXT + device;
	return consume(__func__, device);
}

int cuDevicePrimaryCtxRelease_v2(int device) { return consume(__func__, device); }

int cuCtxPushCurrent_v2(uintptr_t context) {
	int result = consume(__func__, device_of(context));
	if (result == 0 && depth + 1 < MAX_DEPTH)
		contexts[++depth] = context;
	return result;
}

int cuCtxPopCurrent_v2(uintptr_t *context) {
	int result = IN_CURRENT;
	if (result == 0 && depth > 0)
		*context = contexts[depth--];
	return result;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
	int result = IN_CURRENT, old = capture_mode;
	if (result == 0) {
		capture_mode = *mode;
		*mode = old;
	}
	return result;
}

int cuMemGetInfo_v2(uint64_t *available, uint64_t *total) {
	*available = *total = 1 << 30;
	return IN_CURRENT;
}

// The address is aligned as was asked, and no better: the reference promises no default.
int cuMemAddressReserve(uint64_t *at, size_t size, size_t align) {
	return (void)size, *at = align ? align : 4096, IN_CURRENT;
}

// No script has a call on the per-thread stream, which a goroutine cannot rely on.
#define ON_STREAM(stream) \
	consume((stream) == PER_THREAD_STREAM ? "one on the per-thread stream" : __func__, device_of(contexts[depth]))

int cuStreamSynchronize(uintptr_t stream) { return ON_STREAM(stream); }
int cuStreamWaitEvent(uintptr_t stream) { return ON_STREAM(stream); }
int cuEventRecord(uintptr_t event, uintptr_t stream) { return (void)event, ON_STREAM(stream); }

int cuStreamIsCapturing(uintptr_t stream, int *status) {
	*status = stream == CAPTURING_STREAM;
	return ON_STREAM(stream);
}

#define GIVES(name, value) \
	int name(uint64_t *out) { \
		int result = IN_CURRENT; \
		if (result == 0) \
			*out = value; \
		return result; \
	}
#define MAKES(name) GIVES(name, 0x200000)
#define DOES(name) \
	int name(void) { return IN_CURRENT; }

GIVES(cuMemGetAllocationGranularity, 2 << 20)
MAKES(cuMemCreate)
MAKES(cuStreamCreateWithPriority)
MAKES(cuEventCreate)
MAKES(cuModuleLoadData)
MAKES(cuModuleGetFunction)
DOES(cuMemAddressFree)
DOES(cuMemRelease)
DOES(cuMemExportToShareableHandle)
DOES(cuMemImportFromShareableHandle)
DOES(cuMemMap)
DOES(cuMemSetAccess)
DOES(cuMemUnmap)
DOES(cuMemHostRegister_v2)
DOES(cuMemHostUnregister)
DOES(cuMemcpyHtoDAsync_v2)
DOES(cuMemcpyDtoHAsync_v2)
DOES(cuCtxGetStreamPriorityRange)
DOES(cuStreamDestroy_v2)
DOES(cuEventDestroy_v2)
DOES(cuEventQuery)
DOES(cuEventElapsedTime)
DOES(cuModuleUnload)
DOES(cuOccupancyMaxActiveBlocksPerMultiprocessor)
DOES(cuLaunchKernel)
