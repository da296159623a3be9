package pipeline

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// decoder queues the decoding of a parcel that lies in device memory.
type decoder interface {
	launch(s vram.StreamID, base, parcel vram.Ptr, size int64, pieces int, elements int64) error
	close() error
}

func newDecoder(ctx context.Context, dev vram.Device, cache *nvme.Cache, c *stats.Counters) (decoder, error) {
	ordinal := dev.Info().GPU
	if ordinal < 0 {
		return goDecoder{dev, c}, nil
	}
	driver, err := cuda.Load(cuda.Library)
	if err != nil {
		return nil, err
	}
	cu, err := driver.Open(ordinal) // the same primary context as dev's
	if err != nil {
		return nil, err
	}
	k, err := kernel.NewDecoder(ctx, cu, cache, c)
	if err != nil {
		return nil, errors.Join(err, cu.Close())
	}
	return gpuDecoder{cu, k}, nil
}

type gpuDecoder struct {
	cu     *cuda.Context
	kernel *kernel.Decoder
}

func (d gpuDecoder) launch(s vram.StreamID, base, parcel vram.Ptr, _ int64, pieces int, elements int64) error {
	return d.kernel.Launch(uintptr(s), uintptr(base), uintptr(parcel), pieces, elements)
}

func (d gpuDecoder) close() error { return errors.Join(d.kernel.Close(), d.cu.Close()) }

// goDecoder is for devices whose memory the host can address.
type goDecoder struct {
	dev      vram.Device
	counters *stats.Counters
}

func (d goDecoder) launch(s vram.StreamID, base, parcel vram.Ptr, size int64, pieces int, elements int64) error {
	if !d.dev.Info().Host {
		d.counters.Launch(kernel.DecodeLaunch(pieces, elements))
	}
	return d.dev.Call(s, func() error {
		return codec.DecodeParcel(parcel.Host(size), pieces, func(off uint64, n int) []byte {
			return (base + vram.Ptr(off)).Host(int64(n))
		})
	})
}

func (goDecoder) close() error { return nil }
