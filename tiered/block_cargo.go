package tiered

import (
	"errors"

	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/prefetch"
)

// packedForm is a block as the cache folder has it. It is guarded by Store.mu.
type packedForm struct {
	image *pack.Image // nil if there is none, or none that gains
	asOf  uint64      // one more than the set's generation when image was last looked for
}

// cargo is a block in the form in which it travels.
type cargo struct {
	pipeline.Source
	stored int64 // what reading it takes from files
	room   int64 // what it takes of the RAM tier
	packed bool
}

func (b *block) raw() cargo {
	return cargo{Source: b.source, stored: b.source.Bytes(), room: b.source.Len()}
}

// cargo returns the block's packed form if that is to be had, and else its raw one.
func (b *block) cargo() cargo {
	packs := b.model.packs
	if packs == nil {
		return b.raw()
	}
	parcel := b.model.store.pipe.MaxParcel()
	if parcel == 0 {
		return b.raw()
	}
	if now := packs.Generation() + 1; b.image == nil && b.asOf != now {
		b.image, b.asOf = packs.Image(b.source.Ranges(), parcel), now
	}
	if b.image == nil {
		return b.raw()
	}
	// A few sizes, so that one entry's buffer can serve the next.
	step := max(b.model.layout.BlockSize/128, 1)
	return cargo{
		Source: pipeline.Packed{Source: b.image, Parcels: b.image.Parcels},
		stored: b.image.Stored(), room: (b.image.Len() + step - 1) / step * step, packed: true,
	}
}

// forgetPacked is for when the block's packed form has failed.
func (b *block) forgetPacked() {
	s := b.model.store
	if b.held.packed && b.reading == nil {
		s.letGo(b)
		s.ram.Drop(b.key + 1)
	}
	b.packedForm = packedForm{}
	b.model.packInBackground()
}

func ramCost(b *prefetch.Block) int64 { return b.Ref.(*block).cargo().room }

// lostPacking reports whether err is of the packed form alone, so that the raw one may still work.
func lostPacking(err error) bool {
	return errors.Is(err, pack.ErrLost) || errors.Is(err, pipeline.ErrCannotUnpack)
}
