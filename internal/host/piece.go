package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// Piece is some of a model's bytes, raw or packed, that are held and moved just as they are.
// Schedules and expert tables are made of pieces, since they do their own decoding.
type Piece struct {
	Parcels []pack.Parcel // nil if it is raw

	tenancy *Tenancy
	source  pipeline.Source
	extents layout.Extents
	parcel  int64 // the limit that it was cut by
	unpacks bool
	id      pieceID
}

// pieceID is equal for two pieces, of any models, that have the same bytes.
type pieceID [16]byte

// Raw returns extents as the files have them.
func (t *Tenancy) Raw(extents layout.Extents) *Piece {
	return t.newPiece(extents, t.model.manifest.Reader(extents), nil, 0)
}

// Travelling returns extents in the form that crosses the link fastest. Upload leaves it raw on the device.
func (t *Tenancy) Travelling(extents layout.Extents) *Piece {
	if t.model.packs != nil && t.model.host.ram != nil && t.port.MaxParcel() > 0 {
		if p := t.Packed(extents, t.port.MaxParcel()); p != nil {
			p.unpacks = true
			return p
		}
	}
	return t.Raw(extents)
}

// Packed returns extents as parcels of at most so many bytes, or nil if they are not packed or would not gain.
func (t *Tenancy) Packed(extents layout.Extents, parcel int64) *Piece {
	if t.model.packs == nil {
		return nil
	}
	image := t.model.packs.Image(extents.Ranges(), parcel)
	if image == nil {
		return nil
	}
	return t.newPiece(extents, image, image.Parcels, parcel)
}

func (t *Tenancy) newPiece(extents layout.Extents, src pipeline.Source, parcels []pack.Parcel, parcel int64) *Piece {
	content := t.model.manifest.Content(extents)
	id := xxh3.Hash128(fmt.Append(content[:], parcels)).Bytes()
	return &Piece{Parcels: parcels, tenancy: t, source: src, extents: extents, parcel: parcel, id: id}
}

// Len returns the piece's size.
func (p *Piece) Len() int64 { return p.source.Len() }

// reading runs do on the piece's source. If the cache folder has lost that, it packs it again.
func (p *Piece) reading(ctx context.Context, do func(pipeline.Source) error) error {
	err := do(p.source)
	if !errors.Is(err, pack.ErrLost) {
		return err
	}
	if packErr := p.tenancy.Pack(ctx, nil); packErr != nil {
		return errors.Join(err, packErr)
	}
	if again := p.tenancy.Packed(p.extents, p.parcel); again != nil && again.id == p.id {
		return do(again.source)
	}
	return err
}

// Upload copies the piece to the device, from RAM if it is there, and returns when it has arrived.
func (p *Piece) Upload(ctx context.Context, dst vram.Ptr) error {
	err := p.upload(ctx, dst)
	if errors.Is(err, pipeline.ErrCannotUnpack) && p.unpacks { // the RAM budget has shrunk
		return p.tenancy.Raw(p.extents).upload(ctx, dst)
	}
	return err
}

func (p *Piece) upload(ctx context.Context, dst vram.Ptr) error {
	port := p.tenancy.port
	if ram := port.host.cached(p.id); ram != nil {
		defer ram.Release()
		if mem, err := ram.Bytes(); err == nil && ram.Pinned() {
			return p.uploadFrom(ctx, mem, dst)
		}
	}
	return p.reading(ctx, func(src pipeline.Source) error {
		if p.unpacks {
			src = pipeline.Packed{Source: src, Parcels: p.Parcels}
		}
		return port.upload(ctx, port.NewTurn(true), src, pipeline.Target{Len: src.Len(), Device: dst})
	})
}

func (p *Piece) uploadFrom(ctx context.Context, mem []byte, dst vram.Ptr) (err error) {
	var end *vram.Fence
	if port := p.tenancy.port; p.unpacks {
		end, err = port.Unpack(dst, mem, p.Parcels)
	} else {
		end, err = port.Upload(dst, mem)
	}
	if end != nil {
		err = errors.Join(err, end.Wait(context.WithoutCancel(ctx)))
	}
	return err
}

func (p *Piece) fill(ctx context.Context, ram *ramcache.Entry) error {
	port := p.tenancy.port
	err := p.reading(ctx, func(src pipeline.Source) error { return port.Fill(ctx, port.NewTurn(true), src, ram) })
	if err == nil {
		ram.Publish()
	}
	return err
}
