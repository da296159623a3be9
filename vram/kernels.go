package vram

import "github.com/tierstore/tierstore/internal/cuda"

// Kernels loads and launches code on a GPU. Streams, modules and functions are the driver's own handles.
// Only this package implements it, and it may gain methods.
type Kernels interface {
	// Arch is the compute capability, as 10 × major + minor.
	Arch() int
	// DriverVersion is 1000 × major + 10 × minor.
	DriverVersion() int
	// LoadModule loads a CUBIN or PTX text.
	LoadModule(image []byte) (module uintptr, err error)
	UnloadModule(module uintptr) error
	Function(module uintptr, name string) (function uintptr, err error)
	// Occupancy returns the share of a multiprocessor's threads that a kernel can keep resident, in blocks of this many.
	Occupancy(function uintptr, threads uint32) (float64, error)
	// Launch queues a kernel whose parameters are each at most 64 bits wide.
	Launch(stream, function uintptr, blocks, threads uint32, args ...uint64) error
}

type gpuKernels struct{ *cuda.Context }

func (g *gpu) Kernels() Kernels { return gpuKernels{g.ctx} }
func (host) Kernels() Kernels   { return nil }
func (*sim) Kernels() Kernels   { return nil }

func (k gpuKernels) Launch(stream, function uintptr, blocks, threads uint32, args ...uint64) error {
	return k.Context.Launch(onAnyThread(StreamID(stream)), function, blocks, threads, args...)
}
