// Package cuda binds the CUDA driver, which it loads at run time: building
// needs no toolkit, and one binary runs with and without a GPU.
//
// A context belongs to an OS thread and goroutines move between threads, so
// every method of [Context] enters the context, calls the driver and restores
// the caller's context inside a single C function. Each failure goes to the
// device's health monitor, which all contexts on that device share.
package cuda

/*
#cgo LDFLAGS: -ldl
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include "driver.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/tierstore/tierstore/internal/health"
)

// Library is the driver's name for the dynamic loader.
const Library = "libcuda.so.1"

// ErrNoDriver means that the driver cannot be loaded or finds no device.
var ErrNoDriver = errors.New("no CUDA driver answers")

// ErrBroken is matched too if a driver is installed, and fails for another reason than having no device.
var ErrBroken = errors.New("the one installed does not work")

// Results of the driver that callers tell apart.
const (
	OutOfMemory        = 2
	CaptureUnsupported = 900
	CaptureImplicit    = 906 // the default stream, while a blocking stream is capturing
)

// Results of cuInit.
const (
	stubLibrary       = 34
	noDevice          = 100
	systemNotReady    = 802
	driverMismatch    = 803
	compatUnsupported = 804
)

// Error is a failed driver call.
type Error struct {
	Call string
	Code int
	text string
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %s", e.Call, e.text) }

// Driver is a loaded and initialised CUDA driver. It stays loaded for good.
type Driver struct {
	c       *C.ts_driver
	Devices int
	Version int // 1000 × major + 10 × minor

	// Registry gives Open its monitors. It is the process's, unless a test sets its own.
	Registry *health.Registry
}

// Load loads the driver from library, usually [Library].
func Load(library string) (*Driver, error) {
	name := C.CString(library)
	defer C.free(unsafe.Pointer(name))
	var why [512]C.char
	d := &Driver{c: C.ts_load(name, &why[0], C.size_t(len(why))), Registry: &health.Process}
	if d.c == nil {
		return nil, loadFailure(library, C.GoString(&why[0]))
	}
	r := C.ts_init(d.c)
	if err := d.failure(r); err != nil {
		return nil, initFailure(int(r.code), err)
	}
	d.Devices, d.Version = int(r.value), int(r.extra)
	return d, nil
}

// loadFailure tells a library that is absent from one that is damaged, too old, or lacks another.
func loadFailure(library, why string) error {
	absent := C.GoString(C.strerror(C.ENOENT)) // in the loader's language
	if strings.Contains(why, library+": ") && strings.HasSuffix(why, absent) {
		return fmt.Errorf("%w: %s", ErrNoDriver, why)
	}
	return fmt.Errorf("%w: %w: %s; update or reinstall NVIDIA's driver", ErrNoDriver, ErrBroken, why)
}

func initFailure(code int, err error) error {
	remedy := "see what nvidia-smi and dmesg say"
	switch code {
	case noDevice:
		return fmt.Errorf("%w: %w", ErrNoDriver, err)
	case stubLibrary:
		remedy = "take the toolkit's stubs folder out of LD_LIBRARY_PATH"
	case systemNotReady:
		remedy = "on a machine with NVSwitch, start nvidia-fabricmanager"
	case driverMismatch, compatUnsupported:
		remedy = "make " + Library + " match the kernel's module: reboot after an update, or take a compat folder out of the loader's path"
	}
	return fmt.Errorf("%w: %w: %w, code %d; %s", ErrNoDriver, ErrBroken, err, code, remedy)
}

// Current returns the calling thread's context, or zero if it has none.
func (d *Driver) Current() (uintptr, error) {
	r := C.ts_current(d.c)
	return uintptr(r.value), d.failure(r)
}

func (d *Driver) failure(r C.ts_result) error { return d.describe(r.call, r.code) }

func (d *Driver) describe(call *C.char, code C.int) error {
	if code == 0 {
		return nil
	}
	return &Error{
		Call: C.GoString(call),
		Code: int(code),
		text: fmt.Sprintf("%s (%s)", C.GoString(C.ts_error_text(d.c, code)), C.GoString(C.ts_error_name(d.c, code))),
	}
}

// Device attributes, by their numbers in the driver API.
const (
	attributeIntegrated      = 18
	attributeResidentThreads = 39
	attributeCapabilityMajor = 75
	attributeCapabilityMinor = 76
	attributeVirtualMemory   = 102
	attributeExportFD        = 103
)

// Find returns this process's ordinal for the device with a UUID, or -1. It makes no context.
func (d *Driver) Find(uuid [16]byte) int {
	for ordinal := range d.Devices {
		var name [256]C.char
		var own [16]byte
		r := C.ts_device(d.c, C.int(ordinal), &name[0], C.int(len(name)), (*C.char)(unsafe.Pointer(&own[0])))
		if r.code == 0 && own == uuid {
			return ordinal
		}
	}
	return -1
}

// Open retains a device's primary context, the one that PyTorch and the CUDA
// runtime use too. It refuses a device that is lost.
func (d *Driver) Open(ordinal int) (*Context, error) {
	if ordinal >= d.Devices {
		return nil, fmt.Errorf("the driver shows %d device(s), numbered from 0; check nvidia-smi and CUDA_VISIBLE_DEVICES", d.Devices)
	}
	var name [256]C.char
	c := &Context{driver: d, c: C.ts_context{driver: d.c}}
	r := C.ts_device(d.c, C.int(ordinal), &name[0], C.int(len(name)), (*C.char)(unsafe.Pointer(&c.UUID[0])))
	if err := d.failure(r); err != nil {
		return nil, err
	}
	c.Name, c.c.device = C.GoString(&name[0]), C.int(r.value)
	c.Health = d.Registry.Monitor(c.UUID, fmt.Sprintf("cuda:%d", ordinal))
	if err := c.Health.Lost(); err != nil {
		return nil, err
	}

	var err error
	attribute := func(number C.int) C.int {
		r := C.ts_attribute(d.c, c.c.device, number)
		err = errors.Join(err, d.failure(r))
		return C.int(r.value)
	}
	c.Integrated, c.c.exportable = attribute(attributeIntegrated) != 0, attribute(attributeExportFD)
	c.Capability = int(10*attribute(attributeCapabilityMajor) + attribute(attributeCapabilityMinor))
	c.residentThreads = int(attribute(attributeResidentThreads))
	virtualMemory := attribute(attributeVirtualMemory) != 0
	if err != nil {
		return nil, err
	}
	if !virtualMemory {
		return nil, fmt.Errorf("%s lacks CUDA's virtual memory management; on a vGPU, enable unified memory", c.Name)
	}
	r = C.ts_retain(d.c, c.c.device)
	if err := c.check(r); err != nil {
		return nil, err
	}
	c.c.context = r.value
	return c, nil
}
