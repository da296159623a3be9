// Package cudatest gives a test a CUDA driver that follows a script, so that
// the real binding can meet failures that no GPU should be made to give.
//
// A [Script] lists the driver calls expected, each with its device and result.
// A call out of order fails the test, as do calls left over at its end. Every
// script has its own copy of the library and its own registry of health.
package cudatest

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

static int expect(void *library, const char *name, int device, int result) {
	return ((int (*)(const char *, int, int))dlsym(library, "fake_expect"))(name, device, result);
}

static int remaining(void *library, char *complaint, size_t size) {
	return ((int (*)(char *, size_t))dlsym(library, "fake_remaining"))(complaint, size);
}

static int set_thread(void *library, uintptr_t context, int mode) {
	return ((int (*)(uintptr_t, int))dlsym(library, "fake_thread"))(context, mode);
}
*/
import "C"

import (
	"runtime"
	"testing"
	"unsafe"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/health"
)

// Script is a driver with the devices 0 and 1, and the calls that it expects.
// Questions about the driver and its devices need no scripting.
type Script struct {
	Driver *cuda.Driver

	t       testing.TB
	library unsafe.Pointer
}

// New returns an empty script.
func New(t testing.TB) *Script {
	t.Helper()
	path := install(t)
	driver, err := cuda.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	driver.Registry = new(health.Registry)
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	s := &Script{Driver: driver, t: t, library: C.dlopen(name, C.RTLD_NOW|C.RTLD_NOLOAD)}
	t.Cleanup(func() {
		if left, complaint := s.state(); complaint != "" {
			t.Errorf("the driver's script: %s", complaint)
		} else if left > 0 {
			t.Errorf("the driver's script: %d call(s) never came", left)
		}
	})
	return s
}

// Expect adds calls on a device to the script. A call is on a device if it
// names it or its context, or else if that context is the thread's.
func (s *Script) Expect(device int, calls ...Call) {
	s.t.Helper()
	for _, call := range calls {
		name := C.CString(call.Name)
		fits := C.expect(s.library, name, C.int(device), C.int(call.Result))
		C.free(unsafe.Pointer(name))
		if fits == 0 {
			s.t.Fatal("the driver's script is too long; split the test")
		}
	}
}

// Remaining counts the calls that have not come yet.
func (s *Script) Remaining() int {
	left, _ := s.state()
	return left
}

func (s *Script) state() (remaining int, complaint string) {
	var text [256]C.char
	left := C.remaining(s.library, &text[0], C.size_t(len(text)))
	return int(left), C.GoString(&text[0])
}

// Restores runs do on a thread that has a context and a capture mode of its
// own, as an engine's would, and reports whether it has both afterwards.
func (s *Script) Restores(do func()) bool {
	const context, mode = 0xCA11E4, 1
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	C.set_thread(s.library, context, mode)
	do()
	after, err := s.Driver.Current()
	return C.set_thread(s.library, 0, 0) == mode && after == context && err == nil
}
