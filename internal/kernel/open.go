package kernel

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

//go:generate ../nvrtc/fetch.sh
//go:generate go test -run ^TestEmbeddedPTXIsCurrent$ -update

// code is a source, named for its first kernel, and the PTX that was made of it.
type code struct {
	nvrtc.Program
	ptx []byte
}

// Module is one source's kernels, loaded on one GPU.
type Module struct {
	// Origin says where the code came from and, if from PTX, why.
	Origin string

	cache  *cache
	kernel handle
}

// compilerFor finds NVRTC, and keeps what it makes in the cache folder.
func compilerFor(gpu vram.Kernels, cache *nvme.Cache, c *stats.Counters) func() (toolchain, error) {
	return func() (toolchain, error) {
		library, err := nvrtc.Find(needOf(gpu))
		return toolchain{library, gpu.Arch(), folder{cache, &c.KernelCache}}, err
	}
}

func needOf(gpu vram.Kernels) nvrtc.Need {
	return nvrtc.Need{Arch: gpu.Arch(), MaxMajor: gpu.DriverVersion() / 1000}
}

// openModule loads from the cache folder, else through NVRTC, else from the embedded PTX. It fails only if
// ctx ends or all three do. Even when ctx ends, it waits for a compilation under way, which may still use dev.
func openModule(ctx context.Context, dev device, c *stats.Counters, code code, find func() (toolchain, error)) (*Module, error) {
	m := &Module{cache: newCache(dev, &c.KernelCache)}
	tools, err := find()
	if err == nil {
		m.Origin = fmt.Sprintf("NVRTC %s for sm_%d", tools.Version(), tools.arch)
		m.kernel, err = m.cache.compiled(ctx, tools, code.Program)
	}
	if err != nil {
		m.Origin = fmt.Sprintf("embedded PTX (%v)", err)
		var ptxErr error
		if m.kernel, ptxErr = m.cache.embedded(ctx, code.Name, code.ptx); ptxErr != nil {
			return nil, errors.Join(fmt.Errorf("no %s kernel: %w; nor from the embedded PTX: %w", code.Name, err, ptxErr), m.cache.close())
		}
	}
	return m, nil
}

func (m *Module) launch(stream, function uintptr, blocks, threads uint32, args ...uint64) error {
	if m.cache.ctx.Err() != nil {
		return errClosed
	}
	return m.cache.device.Launch(stream, function, blocks, threads, args...)
}

// Close unloads the kernels. Their launches must have finished. A later Close does nothing.
func (m *Module) Close() error { return errors.Join(m.kernel.release(), m.cache.close()) }
