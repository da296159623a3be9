package tiered

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/vram"
)

// Target is the caller's memory for one part: Host, or else Size bytes at Device.
// Either way it must be exactly as large as the part, which catches a wrong shape or dtype.
type Target struct {
	Part
	Host   []byte
	Device vram.Ptr
	Size   int64
}

// Copy fills the caller's memory from the model's files, for an engine that owns
// its weights. It keeps nothing in the store, and takes only staging memory.
// Device memory is written after the work queued on the consumer's stream so far.
//
// When Copy returns, even with an error, nothing touches the targets any more.
// Many targets in one call go faster than one a call.
func (c *Consumer) Copy(ctx context.Context, m *Model, targets ...Target) error {
	s := c.store
	if _, err := m.resolve(nil, s, nil); err != nil {
		return err
	}
	toHost, toDevice, err := m.sortTargets(targets)
	if err != nil {
		return err
	}
	ctx, done, err := m.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if err := c.enter(); err != nil {
		return err
	}
	defer c.work.Done()

	turn := s.pipe.NewTurn(true)
	if _, err := s.pipe.Move(ctx, turn, toHost.source, toHost.targets...); err != nil || len(toDevice.targets) == 0 {
		return err
	}
	if err := c.awaitStream(ctx); err != nil {
		return err
	}
	if packed, ok := m.packed(toDevice); ok {
		if err := s.upload(ctx, turn, packed, pipeline.Target{}); !lostPacking(err) {
			return err
		}
		s.counters.FallbackDispatches.Inc()
	}
	return s.upload(ctx, turn, toDevice.source, toDevice.targets...)
}

// upload is Move, to its very end.
func (s *Store) upload(ctx context.Context, turn *pipeline.Turn, src pipeline.Source, targets ...pipeline.Target) error {
	end, err := s.pipe.Move(ctx, turn, src, targets...)
	if end != nil {
		err = errors.Join(err, end.Wait(context.WithoutCancel(ctx)))
	}
	return err
}

// packed returns a batch as parcels that hold their own addresses, if it has been packed.
func (m *Model) packed(b batch) (pipeline.Packed, bool) {
	if m.packs == nil {
		return pipeline.Packed{}, false
	}
	var image *pack.Image
	if parcel := m.store.pipe.MaxParcel(); parcel > 0 {
		image = m.packs.Image(b.ranges, parcel)
	}
	if image == nil {
		return pipeline.Packed{}, false
	}
	return pipeline.Packed{Source: image, Parcels: image.Parcels}, true
}

// batch is parts laid end to end, and where each goes.
type batch struct {
	source  layout.Reader
	targets []pipeline.Target
	ranges  []pack.Range
}

func (m *Model) sortTargets(targets []Target) (toHost, toDevice batch, err error) {
	toHost.source.Files, toDevice.source.Files = m.files, m.files
	for _, t := range targets {
		item, err := m.source.locate(t.Part)
		if err != nil {
			return toHost, toDevice, err
		}
		b, room := &toDevice, t.Size
		if t.Device == 0 {
			b, room = &toHost, int64(len(t.Host))
		} else if t.Host != nil {
			return toHost, toDevice, fmt.Errorf("%w: the target of %s has both Host and Device", ErrArgument, quote(t.Tensor))
		}
		if room != item.Bytes() {
			return toHost, toDevice, fmt.Errorf("%w: %s is %s%v, which takes %d bytes, but its target has %d",
				ErrArgument, quote(t.Tensor), m.source.Tensors[item.Tensor].DType, item.Shape, item.Bytes(), room)
		}
		if room > 0 {
			var off int64
			b.source.Extents, off = b.source.Append(m.source.Tensors[item.Tensor].File, item.Region)
			b.ranges = append(b.ranges, pack.Range{File: m.source.Tensors[item.Tensor].File, Region: item.Region, Len: room, Dst: uint64(t.Device)})
			b.targets = append(b.targets, pipeline.Target{Off: off, Len: room, Device: t.Device, Host: t.Host})
		}
	}
	return toHost, toDevice, nil
}
