package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/vram"
)

// Copy is parts of a model, and where in the caller's own memory each goes.
type Copy struct {
	manifest         *catalog.Manifest
	toHost, toDevice batch
}

// batch is parts laid end to end.
type batch struct {
	extents layout.Extents
	targets []pipeline.Target
	ranges  []pack.Range
}

// NewCopy returns a copy of nothing yet.
func NewCopy(m *catalog.Manifest) *Copy { return &Copy{manifest: m} }

// Add adds a part that goes to host, or else to size bytes at device.
func (c *Copy) Add(part catalog.Part, host []byte, device vram.Ptr, size int64) error {
	item, err := c.manifest.Locate(part)
	if err != nil {
		return err
	}
	b, tensor := &c.toDevice, &c.manifest.Tensors[item.Tensor]
	if device == 0 {
		b, size = &c.toHost, int64(len(host))
	} else if host != nil {
		return fmt.Errorf("%w: the target of %s has both Host and Device", errs.ErrArgument, errs.Quote(part.Tensor))
	}
	if size != item.Bytes() {
		return fmt.Errorf("%w: %s is %s%v, which takes %d bytes, but its target has %d",
			errs.ErrArgument, errs.Quote(part.Tensor), tensor.DType, item.Shape, item.Bytes(), size)
	}
	if size > 0 {
		var off int64
		b.extents, off = b.extents.Append(tensor.File, item.Region)
		b.ranges = append(b.ranges, pack.Range{File: tensor.File, Region: item.Region, Len: size, Dst: uint64(device)})
		b.targets = append(b.targets, pipeline.Target{Off: off, Len: size, Device: device, Host: host})
	}
	return nil
}

// Copy fills the targets through staging, those on the device once vacate has returned.
// When it returns, even with an error, nothing touches them any more.
func (p *Port) Copy(ctx context.Context, c *Copy, vacate func() error) error {
	turn := p.NewTurn(true)
	if _, err := p.Move(ctx, turn, c.manifest.Reader(c.toHost.extents), c.toHost.targets...); err != nil || len(c.toDevice.targets) == 0 {
		return err
	}
	if err := vacate(); err != nil {
		return err
	}
	if image := p.imageOf(c); image != nil { // its parcels hold their own addresses
		if err := p.upload(ctx, turn, pipeline.Packed{Source: image, Parcels: image.Parcels}, pipeline.Target{}); !LostPacking(err) {
			return err
		}
		p.Counters.FallbackDispatches.Inc()
	}
	return p.upload(ctx, turn, c.manifest.Reader(c.toDevice.extents), c.toDevice.targets...)
}

func (p *Port) imageOf(c *Copy) *pack.Image {
	if m := p.host.find(c.manifest); m != nil && m.packs != nil {
		if parcel := p.MaxParcel(); parcel > 0 {
			return m.packs.Image(c.toDevice.ranges, parcel)
		}
	}
	return nil
}

// upload is Move, to its very end.
func (p *Port) upload(ctx context.Context, turn *pipeline.Turn, src pipeline.Source, targets ...pipeline.Target) error {
	end, err := p.Move(ctx, turn, src, targets...)
	if end != nil {
		err = errors.Join(err, end.Wait(context.WithoutCancel(ctx)))
	}
	return err
}
