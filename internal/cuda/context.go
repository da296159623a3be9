package cuda

/*
#include <stdlib.h>
#include "driver.h"
*/
import "C"

import (
	"fmt"
	"time"
	"unsafe"

	"github.com/tierstore/tierstore/internal/health"
)

// Context is a device's primary context. Its methods are safe from any
// goroutine. Host memory passed to them must lie outside the Go heap, since
// the driver keeps using it after the call.
//
// Once the device is lost, every error is the monitor's, and the calls that
// free something on the device return nil.
type Context struct {
	Name       string
	UUID       [16]byte
	Integrated bool // the GPU shares the CPU's memory
	Capability int  // the compute capability, as 10 × major + minor
	Health     *health.Monitor

	residentThreads int // the most on one multiprocessor

	driver *Driver
	c      C.ts_context
}

func (c *Context) check(r C.ts_result) error {
	if r.code == 0 && r.restore_code == 0 {
		return nil
	}
	during := working
	if r.entering != 0 {
		during = entering
	}
	return judge(c.Health, during, c.driver.failure(r), c.driver.describe(r.restore_call, r.restore_code))
}

// freed is check for a call that frees: on a lost device, nobody could do better by trying again.
func (c *Context) freed(r C.ts_result) error {
	if err := c.check(r); c.Health.Lost() == nil {
		return err
	}
	return nil
}

func (c *Context) value(r C.ts_result) (uintptr, error) { return uintptr(r.value), c.check(r) }

func host(mem []byte) unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(mem)) }

// Close drops our reference to the context.
func (c *Context) Close() error { return c.freed(C.ts_release(c.c)) }

// Arch returns Capability.
func (c *Context) Arch() int { return c.Capability }

// DriverVersion returns [Driver.Version].
func (c *Context) DriverVersion() int { return c.driver.Version }

// Probe makes a few cheap calls, so that Health learns of a failure that nobody has met yet.
func (c *Context) Probe() error { return c.check(C.ts_probe(c.c)) }

// Memory returns the device's free and total bytes.
func (c *Context) Memory() (free, total int64, err error) {
	r := C.ts_memory(c.c)
	return int64(r.value), int64(r.extra), c.check(r)
}

// Granule returns the step in which memory is created and mapped.
func (c *Context) Granule() (int64, error) {
	r := C.ts_granule(c.c)
	return int64(r.value), c.check(r)
}

// Reserve reserves addresses, from a multiple of align. Map needs a multiple of the granule.
func (c *Context) Reserve(size, align int64) (uintptr, error) {
	return c.value(C.ts_reserve(c.c, C.size_t(size), C.size_t(align)))
}

// Unreserve frees what Reserve gave.
func (c *Context) Unreserve(at uintptr, size int64) error {
	return c.freed(C.ts_unreserve(c.c, C.uint64_t(at), C.size_t(size)))
}

// Create allocates physical memory, exportable where the device allows.
func (c *Context) Create(size int64) (uintptr, error) {
	return c.value(C.ts_create(c.c, C.size_t(size)))
}

// Destroy releases what Create gave. The memory goes with its last mapping.
func (c *Context) Destroy(handle uintptr) error {
	return c.freed(C.ts_destroy(c.c, C.uint64_t(handle)))
}

// Map makes a whole handle readable and writable at a reserved address.
func (c *Context) Map(at uintptr, size int64, handle uintptr) error {
	return c.check(C.ts_map(c.c, C.uint64_t(at), C.size_t(size), C.uint64_t(handle), 1))
}

// MapReadOnly is Map for memory that must not be written.
func (c *Context) MapReadOnly(at uintptr, size int64, handle uintptr) error {
	return c.check(C.ts_map(c.c, C.uint64_t(at), C.size_t(size), C.uint64_t(handle), 0))
}

// Export returns a new descriptor for a handle, which keeps its memory alive.
func (c *Context) Export(handle uintptr) (fd int, err error) {
	r := C.ts_export(c.c, C.uint64_t(handle))
	return int(r.value), c.check(r)
}

// Import makes a handle of another process's Export. The descriptor stays the caller's.
func (c *Context) Import(fd int) (uintptr, error) { return c.value(C.ts_import(c.c, C.int(fd))) }

// Unmap undoes Map. It does not wait for queued work.
func (c *Context) Unmap(at uintptr, size int64) error {
	return c.freed(C.ts_unmap(c.c, C.uint64_t(at), C.size_t(size)))
}

// Pin page-locks host memory.
func (c *Context) Pin(mem []byte) error { return c.check(C.ts_pin(c.c, host(mem), C.size_t(len(mem)))) }

// Unpin undoes Pin. It can fail on a lost device too: the addresses must then not be used again.
func (c *Context) Unpin(mem []byte) error { return c.check(C.ts_unpin(c.c, host(mem))) }

// NewStream creates a stream that does not synchronise with the default one.
// It has the highest priority, so that its short kernels get the multiprocessors
// as they come free, ahead of the rest of an engine's large ones.
func (c *Context) NewStream() (uintptr, error) { return c.value(C.ts_new_stream(c.c)) }

// DestroyStream frees a stream once its work is done.
func (c *Context) DestroyStream(stream uintptr) error {
	return c.freed(C.ts_destroy_stream(c.c, C.uintptr_t(stream)))
}

// Sync waits for all work on a stream. It refuses a capturing stream as Record does.
func (c *Context) Sync(stream uintptr) error { return c.check(C.ts_sync(c.c, C.uintptr_t(stream))) }

// NewEvent creates an event. Only timed ones work with Elapsed.
func (c *Context) NewEvent(timed bool) (uintptr, error) {
	var flag C.int
	if timed {
		flag = 1
	}
	return c.value(C.ts_new_event(c.c, flag))
}

// DestroyEvent frees an event.
func (c *Context) DestroyEvent(event uintptr) error {
	return c.freed(C.ts_destroy_event(c.c, C.uintptr_t(event)))
}

// Record queues an event. A capturing stream gives CaptureUnsupported or CaptureImplicit, and is left intact.
func (c *Context) Record(event, stream uintptr) error {
	return c.check(C.ts_record(c.c, C.uintptr_t(event), C.uintptr_t(stream)))
}

// Wait orders a stream after an event. It refuses a capturing stream as Record does.
func (c *Context) Wait(stream, event uintptr) error {
	return c.check(C.ts_wait(c.c, C.uintptr_t(stream), C.uintptr_t(event)))
}

// Await reports whether an event has fired, waiting about patience for it.
// On a lost device it does not wait.
func (c *Context) Await(event uintptr, patience time.Duration) (bool, error) {
	if err := c.Health.Lost(); err != nil {
		return false, err
	}
	r := C.ts_await(c.c, C.uintptr_t(event), C.int64_t(min(patience, time.Second)))
	err := c.check(r)
	return r.value != 0 && err == nil, err
}

// Elapsed returns the time between two fired events, which may be negative.
// The driver gives 24 bits of it.
func (c *Context) Elapsed(from, to uintptr) (time.Duration, error) {
	r := C.ts_elapsed(c.c, C.uintptr_t(from), C.uintptr_t(to))
	return time.Duration(r.value), c.check(r)
}

// Upload queues a copy to the device.
func (c *Context) Upload(stream, dst uintptr, src []byte) error {
	return c.check(C.ts_upload(c.c, C.uintptr_t(stream), C.uint64_t(dst), host(src), C.size_t(len(src))))
}

// Download queues a copy from the device.
func (c *Context) Download(stream uintptr, dst []byte, src uintptr) error {
	return c.check(C.ts_download(c.c, C.uintptr_t(stream), host(dst), C.uint64_t(src), C.size_t(len(dst))))
}

// Copy queues a copy within the device.
func (c *Context) Copy(stream, dst, src uintptr, size int64) error {
	return c.check(C.ts_copy(c.c, C.uintptr_t(stream), C.uint64_t(dst), C.uint64_t(src), C.size_t(size)))
}

// LoadModule loads a CUBIN or PTX text.
func (c *Context) LoadModule(image []byte) (uintptr, error) {
	terminated := append(image[:len(image):len(image)], 0)
	return c.value(C.ts_load_module(c.c, host(terminated)))
}

// UnloadModule frees a module.
func (c *Context) UnloadModule(module uintptr) error {
	return c.freed(C.ts_unload_module(c.c, C.uintptr_t(module)))
}

// Function finds a kernel in a module.
func (c *Context) Function(module uintptr, name string) (uintptr, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return c.value(C.ts_function(c.c, C.uintptr_t(module), text))
}

// Occupancy returns the share of a multiprocessor's threads that a kernel can
// keep resident, in blocks of this many threads.
func (c *Context) Occupancy(function uintptr, threads uint32) (float64, error) {
	r := C.ts_resident_blocks(c.c, C.uintptr_t(function), C.int(threads))
	return float64(r.value) * float64(threads) / float64(max(c.residentThreads, 1)), c.check(r)
}

// Launch queues a kernel whose parameters are each at most 64 bits wide.
func (c *Context) Launch(stream, function uintptr, blocks, threads uint32, args ...uint64) error {
	if len(args) > C.TS_MAX_ARGS {
		return fmt.Errorf("a kernel takes at most %d arguments, not %d", C.TS_MAX_ARGS, len(args))
	}
	return c.check(C.ts_launch(c.c, C.uintptr_t(stream), C.uintptr_t(function), C.uint(blocks), C.uint(threads),
		(*C.uint64_t)(unsafe.SliceData(args)), C.int(len(args))))
}
