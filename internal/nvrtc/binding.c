#define _GNU_SOURCE
#include "binding.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { OUT_OF_MEMORY = 1 };

#define NVRTC_FUNCTIONS(F) \
	F(int, nvrtcVersion, int *, int *) \
	F(const char *, nvrtcGetErrorString, int) \
	F(int, nvrtcGetNumSupportedArchs, int *) \
	F(int, nvrtcGetSupportedArchs, int *) \
	F(int, nvrtcCreateProgram, void **, const char *, const char *, int, char **, char **) \
	F(int, nvrtcDestroyProgram, void **) \
	F(int, nvrtcCompileProgram, void *, int, char **) \
	F(int, nvrtcGetProgramLogSize, void *, size_t *) \
	F(int, nvrtcGetProgramLog, void *, char *) \
	F(int, nvrtcGetCUBINSize, void *, size_t *) \
	F(int, nvrtcGetCUBIN, void *, char *) \
	F(int, nvrtcGetPTXSize, void *, size_t *) \
	F(int, nvrtcGetPTX, void *, char *)

struct ts_nvrtc {
#define FIELD(result, name, ...) result (*name)(__VA_ARGS__);
	NVRTC_FUNCTIONS(FIELD)
};

ts_nvrtc_library ts_nvrtc_load(const char *name) {
	ts_nvrtc_library l = {0};
	ts_nvrtc n;
	void *handle = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
	if (!handle) {
		snprintf(l.why, sizeof l.why, "%s", dlerror());
		return l;
	}
#define BIND(result, symbol, ...) \
	if (!(*(void **)&n.symbol = dlsym(handle, #symbol))) { \
		snprintf(l.why, sizeof l.why, "%s lacks " #symbol ", so it is not NVRTC 11.2 or later", name); \
		return l; \
	}
	NVRTC_FUNCTIONS(BIND)

	Dl_info file;
	if (dladdr(*(void **)&n.nvrtcVersion, &file) && n.nvrtcVersion(&l.major, &l.minor) == 0 &&
	    n.nvrtcGetNumSupportedArchs(&l.arch_count) == 0 && l.arch_count >= 0 && l.arch_count <= TS_MAX_ARCHS &&
	    n.nvrtcGetSupportedArchs(l.archs) == 0 && (l.api = malloc(sizeof n))) {
		*l.api = n;
		l.path = file.dli_fname;
	} else {
		snprintf(l.why, sizeof l.why, "%s does not give its version and architectures", name);
	}
	return l;
}

void ts_nvrtc_preload(const char *path) { dlopen(path, RTLD_LAZY | RTLD_LOCAL); }

// fetch copies one of a program's products, followed by a NUL.
static int fetch(void *program, int (*measure)(void *, size_t *), int (*get)(void *, char *), char **to, size_t *size) {
	int code = measure(program, size);
	if (code != 0 || *size == 0)
		return code;
	return (*to = calloc(*size + 1, 1)) ? get(program, *to) : OUT_OF_MEMORY;
}

ts_nvrtc_output ts_nvrtc_compile(ts_nvrtc *n, const char *name, const char *source, char **flags, int flag_count,
				 int ptx) {
	ts_nvrtc_output out = {0};
	void *program;
	int code = n->nvrtcCreateProgram(&program, source, name, 0, NULL, NULL);
	if (code == 0) {
		size_t log_size;
		code = n->nvrtcCompileProgram(program, flag_count, flags);
		if (code != 0)
			fetch(program, n->nvrtcGetProgramLogSize, n->nvrtcGetProgramLog, &out.log, &log_size);
		else if (ptx)
			code = fetch(program, n->nvrtcGetPTXSize, n->nvrtcGetPTX, &out.code, &out.size);
		else
			code = fetch(program, n->nvrtcGetCUBINSize, n->nvrtcGetCUBIN, &out.code, &out.size);
		n->nvrtcDestroyProgram(&program);
	}
	if (code != 0)
		out.failure = n->nvrtcGetErrorString(code);
	else if (!out.code)
		out.failure = "its flags leave no code to load";
	return out;
}
