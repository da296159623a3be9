package kernel

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"math"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

//go:generate ../nvrtc/fetch.sh
//go:generate go test -run ^TestEmbeddedPTXIsCurrent$ -update

//go:embed decode.ptx
var decodePTX []byte

var decodeProgram = nvrtc.Program{Name: codec.KernelName, Source: codec.Packed.Kernel}

// Decoder launches the kernel that turns parcels into raw weights.
type Decoder struct {
	// Origin says where the code came from and, if from PTX, why.
	Origin string

	cache     *cache
	kernel    handle
	occupancy float64
	counters  *stats.Counters
}

// NewDecoder loads the kernel: from the cache folder, else through NVRTC, else
// from the embedded PTX. It fails only if ctx ends or all three do. Even when
// ctx ends, it waits for a compilation under way, which may still use cu.
func NewDecoder(ctx context.Context, cu vram.Kernels, cache *nvme.Cache, c *stats.Counters) (*Decoder, error) {
	return newDecoder(ctx, cu, c, func() (toolchain, error) {
		library, err := nvrtc.Find(needOf(cu))
		return toolchain{library, cu.Arch(), folder{cache, &c.KernelCache}}, err
	})
}

func needOf(cu vram.Kernels) nvrtc.Need {
	return nvrtc.Need{Arch: cu.Arch(), MaxMajor: cu.DriverVersion() / 1000}
}

func newDecoder(ctx context.Context, dev device, c *stats.Counters, find func() (toolchain, error)) (*Decoder, error) {
	d := &Decoder{cache: newCache(dev, &c.KernelCache), counters: c}
	tools, err := find()
	if err == nil {
		d.Origin = fmt.Sprintf("NVRTC %s for sm_%d", tools.Version(), tools.arch)
		d.kernel, err = d.cache.compiled(ctx, tools, decodeProgram)
	}
	if err != nil {
		d.Origin = fmt.Sprintf("embedded PTX (%v)", err)
		var ptxErr error
		if d.kernel, ptxErr = d.cache.embedded(ctx, codec.KernelName, decodePTX); ptxErr != nil {
			return nil, errors.Join(fmt.Errorf("no decoder: %w; nor from the embedded PTX: %w", err, ptxErr), d.cache.close())
		}
	}
	if occupancy, err := dev.Occupancy(d.kernel.function, codec.KernelThreads); err == nil {
		d.occupancy = occupancy
	}
	return d, nil
}

// Launch queues on stream the decoding of the parcel at a device address, to
// base plus each piece's offset. Its pieces make elements two-byte values in
// all. Launch does not wait, and is safe for concurrent use.
func (d *Decoder) Launch(stream, base, parcel uintptr, pieces int, elements int64) error {
	switch {
	case pieces == 0:
		return nil
	case pieces < 0 || pieces > math.MaxInt32:
		return fmt.Errorf("a launch decodes up to %d pieces, not %d", math.MaxInt32, pieces)
	case d.cache.ctx.Err() != nil:
		return errClosed
	}
	err := d.cache.device.Launch(stream, d.kernel.function, uint32(pieces), codec.KernelThreads, uint64(base), uint64(parcel))
	if err != nil {
		return err
	}
	launch := decodeLaunch(pieces, elements)
	launch.Occupancy = d.occupancy
	d.counters.Launch(launch)
	return nil
}

// decodeLaunch describes what [Decoder.Launch] would launch, for a simulated device to count.
func decodeLaunch(pieces int, elements int64) stats.Launch {
	return stats.Launch{
		Blocks:            int64(pieces),
		Threads:           codec.KernelThreads,
		ElementsPerThread: codec.FrameSize / 2 / codec.KernelThreads,
		Elements:          elements,
		ParameterBytes:    16, // two pointers
	}
}

// Close unloads the kernel. Its launches must have finished. A later Close does nothing.
func (d *Decoder) Close() error { return errors.Join(d.kernel.release(), d.cache.close()) }
