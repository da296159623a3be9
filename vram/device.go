package vram

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/tierstore/tierstore/internal/health"
	"github.com/tierstore/tierstore/stats"
)

var (
	// ErrNoDevice is returned by Open for a device that is not there.
	ErrNoDevice = errors.New("device not available")
	// ErrOutOfMemory is returned when the device has less memory free than the budget allows.
	ErrOutOfMemory = errors.New("device out of memory")
	// ErrLost is matched by the errors of a device that can do no more work. They give the first cause.
	ErrLost = health.ErrLost
	// ErrCapturing is returned for a stream that is being captured into a CUDA graph.
	ErrCapturing = errors.New("the stream is capturing a CUDA graph; acquire before the capture and release after it")
)

// Ptr is an address on a device: a CUdeviceptr, or for the simulator and for
// "none" an address in this process.
type Ptr uintptr

// Host returns the n bytes at p, which must belong to a device with [Info.Host]
// set or, inside [Device.Call], to the simulator.
func (p Ptr) Host(n int64) []byte { return unsafe.Slice((*byte)(p.raw()), n) }

// raw is safe because p lies in a mapping, which the collector neither moves nor frees.
func (p Ptr) raw() unsafe.Pointer { return unsafe.Add(nil, uintptr(p)) }

// StreamID names a stream: a CUstream or cudaStream_t. Zero is the default stream.
// On a GPU, the per-thread default stream is ordered through the legacy one.
type StreamID uintptr

// Handle names physical memory.
type Handle uintptr

// Event names a device event.
type Event uintptr

// Info describes a device.
type Info struct {
	Name       string // "cuda:N", "sim", "sim:N" or "none"
	Model      string // what a person would call it
	UUID       string // of a GPU, in hex; other processes may number it differently
	Granule    int64  // memory is created and mapped in multiples of this
	GPU        int    // its CUDA ordinal, or -1
	Host       bool   // it is no device at all: memory is RAM, and work is done when a call returns
	Integrated bool   // its memory is also the CPU's
}

// Device is what the store needs of a GPU. Its methods are safe from any
// goroutine. Only this package implements it, and it may gain methods.
//
// On a lost device, Unmap, Unreserve and the Destroy methods still succeed.
type Device interface {
	Info() Info
	// Memory returns the free and total bytes, as the driver reports them.
	Memory() (free, total int64, err error)

	// Health probes the device, without waiting for queued work, and returns what is known of it.
	Health() stats.HealthReport
	// Alive returns a context that ends when the device is lost, with an [ErrLost] for its cause.
	Alive() context.Context

	// Reserve and Unreserve make and free addresses with no memory behind them.
	Reserve(size int64) (Ptr, error)
	Unreserve(at Ptr, size int64) error
	// Create and Destroy make and free physical memory.
	Create(size int64) (Handle, error)
	Destroy(h Handle) error
	// Map puts all of h at a reserved address; h may be at several at once.
	Map(at Ptr, size int64, h Handle) error
	// Unmap undoes one Map, without waiting for queued work.
	Unmap(at Ptr, size int64) error
	// Pin and Unpin page-lock host memory, which must lie outside the Go heap.
	Pin(mem []byte) error
	Unpin(mem []byte) error

	NewStream() (StreamID, error)
	DestroyStream(s StreamID) error
	// Sync waits for all that is queued on s.
	Sync(s StreamID) error
	NewEvent(timed bool) (Event, error)
	DestroyEvent(e Event) error
	// Record queues e on s.
	Record(e Event, s StreamID) error
	// Wait holds up later work on s until the latest Record of e has fired.
	Wait(s StreamID, e Event) error
	// Await reports whether e has fired, waiting about patience for it.
	Await(e Event, patience time.Duration) (bool, error)
	// Time returns when a timed event fired, on the device's own clock.
	Time(e Event) (time.Duration, error)

	// Upload and Download queue copies. The host memory must lie outside the
	// Go heap and stay untouched until the stream has passed the copy.
	Upload(s StreamID, dst Ptr, src []byte) error
	Download(s StreamID, dst []byte, src Ptr) error
	// Compute queues a stand-in for an engine's kernel: it keeps s busy for d,
	// and only then copies size bytes, if any, from src to dst.
	Compute(s StreamID, d time.Duration, dst, src Ptr, size int64) error
	// Call queues a Go function as if it were a kernel, on a device whose memory
	// the host can address; a GPU returns [errors.ErrUnsupported]. On the
	// simulator its error fails the device, as a kernel's would.
	Call(s StreamID, kernel func() error) error
	// Kernels returns a GPU's way to run kernels. Any other device returns nil, and has Call.
	Kernels() Kernels
	// Graphs returns the calls for work that is captured once and replayed.
	Graphs() Graphs

	// Close lets go of the device. A later Close does nothing.
	Close() error

	monitor() *health.Monitor
	sharing() sharing
}
