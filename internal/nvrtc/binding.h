// The part of NVRTC that tierstore uses, declared here so that building needs no toolkit.
#ifndef TIERSTORE_NVRTC_H
#define TIERSTORE_NVRTC_H

#include <stddef.h>

typedef struct ts_nvrtc ts_nvrtc;

#define TS_MAX_ARCHS 128

// A loaded library or, if api is NULL, why there is none.
typedef struct {
	ts_nvrtc *api;
	const char *path;
	int major, minor;
	int archs[TS_MAX_ARCHS], arch_count;
	char why[512];
} ts_nvrtc_library;

// The outcome of a compilation. The caller frees code and log, which may be NULL.
typedef struct {
	const char *failure; // NULL on success
	char *code, *log;
	size_t size;
} ts_nvrtc_output;

ts_nvrtc_library ts_nvrtc_load(const char *name);
void ts_nvrtc_preload(const char *path);
ts_nvrtc_output ts_nvrtc_compile(ts_nvrtc *n, const char *name, const char *source, char **flags, int flag_count,
				 int ptx);

#endif
