package kernel

import (
	"context"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Parcels decodes parcels on any device: with the kernel on a GPU, and else with the encoding's Go code.
type Parcels struct {
	dev      vram.Device
	gpu      *Decoder // nil where the host can address the device's memory
	counters *stats.Counters
}

// OpenParcels returns dev's decoder. On a GPU it may have to compile, as [NewDecoder] does.
func OpenParcels(ctx context.Context, dev vram.Device, cache *nvme.Cache, c *stats.Counters) (_ *Parcels, err error) {
	p := &Parcels{dev: dev, counters: c}
	if kernels := dev.Kernels(); kernels != nil {
		if p.gpu, err = NewDecoder(ctx, kernels, cache, c); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// Decode queues the decoding of a parcel that lies in device memory. Its pieces write raw bytes in all, from base on.
func (p *Parcels) Decode(s vram.StreamID, base, parcel vram.Ptr, size int64, pieces int, raw int64) error {
	if p.gpu != nil {
		return p.gpu.Launch(uintptr(s), uintptr(base), uintptr(parcel), pieces, raw/2)
	}
	if !p.dev.Info().Host {
		p.counters.Launch(decodeLaunch(pieces, raw/2))
	}
	return p.dev.Call(s, func() error {
		return codec.Packed.Decode(parcel.Host(size), pieces, func(off uint64, n int) []byte {
			return (base + vram.Ptr(off)).Host(int64(n))
		})
	})
}

// Close unloads the kernel. Its launches must have finished.
func (p *Parcels) Close() error {
	if p.gpu == nil {
		return nil
	}
	return p.gpu.Close()
}
