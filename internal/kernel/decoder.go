package kernel

import (
	"context"
	_ "embed"
	"fmt"
	"math"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

//go:embed decode.ptx
var decodePTX []byte

var decodeCode = code{nvrtc.Program{Name: codec.KernelName, Source: codec.Packed.Kernel}, decodePTX}

// Decoder launches the kernel that turns parcels into raw weights.
type Decoder struct {
	*Module
	occupancy float64
	counters  *stats.Counters
}

// NewDecoder loads the kernel, which may take compiling it.
func NewDecoder(ctx context.Context, gpu vram.Kernels, cache *nvme.Cache, c *stats.Counters) (*Decoder, error) {
	return newDecoder(ctx, gpu, c, compilerFor(gpu, cache, c))
}

func newDecoder(ctx context.Context, dev device, c *stats.Counters, find func() (toolchain, error)) (*Decoder, error) {
	module, err := openModule(ctx, dev, c, decodeCode, find)
	if err != nil {
		return nil, err
	}
	d := &Decoder{Module: module, counters: c}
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
	}
	err := d.launch(stream, d.kernel.function, uint32(pieces), codec.KernelThreads, uint64(base), uint64(parcel))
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
