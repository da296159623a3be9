package nvrtc

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "binding.h"
*/
import "C"

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

// Library is a loaded NVRTC. It stays loaded for good, and is safe for concurrent
// use, though a process compiles one program at a time.
type Library struct {
	Path         string
	Major, Minor int

	api     *C.ts_nvrtc
	name    *C.char // as the loader has it
	archs   []int
	size    int64 // of the file
	preload sync.Once
}

// open loads the library at a path, or of a name that the loader knows.
func open(name string) (*Library, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	loaded := C.ts_nvrtc_load(text)
	if loaded.api == nil {
		return nil, errors.New(C.GoString(&loaded.why[0]))
	}
	l := &Library{Path: C.GoString(loaded.path), Major: int(loaded.major), Minor: int(loaded.minor), api: loaded.api, name: loaded.path}
	for _, arch := range loaded.archs[:loaded.arch_count] {
		l.archs = append(l.archs, int(arch))
	}
	if path, err := filepath.EvalSymlinks(l.Path); err == nil {
		l.Path = path
	}
	if info, err := os.Stat(l.Path); err == nil {
		l.size = info.Size()
	}
	return l, nil
}

// Version names the build. NVRTC does not give its patch level, so the size of its file stands for that.
func (l *Library) Version() string { return fmt.Sprintf("%d.%d+%x", l.Major, l.Minor, l.size) }

// CUBIN compiles p to machine code for a compute capability, such as 90.
func (l *Library) CUBIN(p Program, arch int) ([]byte, error) {
	return l.compile(p, fmt.Sprintf("sm_%d", arch), 0)
}

// PTX compiles p for a compute capability and all later ones. Only a driver at
// least as new as the library takes the result.
func (l *Library) PTX(p Program, arch int) ([]byte, error) {
	text, err := l.compile(p, fmt.Sprintf("compute_%d", arch), 1)
	return bytes.TrimRight(text, "\x00"), err
}

func (l *Library) compile(p Program, target string, ptx C.int) ([]byte, error) {
	args := append([]string{p.Name + ".cu", p.Source, "--gpu-architecture=" + target}, p.flags()...)
	if slices.ContainsFunc(args, func(s string) bool { return strings.Contains(s, "\x00") }) {
		return nil, fmt.Errorf("cannot compile %q: its name, source and options must hold no NUL", p.Name)
	}
	texts := make([]*C.char, len(args))
	for i, arg := range args {
		texts[i] = C.CString(arg)
		defer C.free(unsafe.Pointer(texts[i]))
	}
	l.preload.Do(l.loadBuiltins)

	name, source, flags := texts[0], texts[1], texts[2:]
	var out C.ts_nvrtc_output
	l.keepSignals(func() { out = C.ts_nvrtc_compile(l.api, name, source, &flags[0], C.int(len(flags)), ptx) })
	defer C.free(unsafe.Pointer(out.code))
	defer C.free(unsafe.Pointer(out.log))
	if out.failure != nil {
		return nil, &CompileError{Name: p.Name, Target: target, Cause: C.GoString(out.failure), Log: C.GoString(out.log)}
	}
	return bytes.Clone(unsafe.Slice((*byte)(unsafe.Pointer(out.code)), out.size)), nil
}

// loadBuiltins loads the library that NVRTC will ask for by its bare name, which
// the loader cannot find in pip's folders. If it is missing, NVRTC's log says so.
func (l *Library) loadBuiltins() {
	path := C.CString(filepath.Join(filepath.Dir(l.Path), fmt.Sprintf("libnvrtc-builtins.so.%d.%d", l.Major, l.Minor)))
	defer C.free(unsafe.Pointer(path))
	C.ts_nvrtc_preload(path)
}
