package host

import (
	"errors"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
)

// source is where one model reads a block from.
type source struct {
	model   *model
	content catalog.Content
	files   layout.Reader
	full    int64 // the size of a dense block in its layout

	// Guarded by Host.mu.
	image *pack.Image // as the cache folder has it; nil if there is none, or none that gains
	asOf  uint64      // one more than the set's generation when image was last looked for
}

// cargo is a block in the form in which it travels.
type cargo struct {
	pipeline.Source
	encoding *codec.Encoding
	stored   int64 // what reading it takes from files
	room     int64 // what it takes of the RAM tier
	partial  bool  // more of it may yet be packed
}

func (s *source) raw() cargo { return cargo{s.files, codec.Raw, s.files.Bytes(), s.files.Len(), false} }

// cargo returns the block's packed form if that is to be had, and else its raw one.
func (s *source) cargo() cargo {
	packs := s.model.packs
	if packs == nil {
		return s.raw()
	}
	parcel := s.model.host.maxParcel()
	if parcel == 0 {
		return s.raw()
	}
	if now := packs.Generation() + 1; (s.image == nil || s.image.Partial) && s.asOf != now {
		s.image, s.asOf = packs.Image(s.files.Ranges(), parcel), now
	}
	if s.image == nil {
		return s.raw()
	}
	// A few sizes, so that one entry's buffer can serve the next.
	step := max(s.full/128, 1)
	return cargo{pipeline.Packed{Source: s.image, Parcels: s.image.Parcels}, codec.Packed, s.image.Stored(), (s.image.Len() + step - 1) / step * step, s.image.Partial}
}

// forgetPacked is for when the packed form has failed.
func (s *source) forgetPacked() {
	s.image, s.asOf = nil, 0
	s.model.packInBackground()
}

// maxParcel returns the largest parcel that every device can decode just now, since any may be served from an entry.
func (h *Host) maxParcel() (size int64) {
	for _, p := range h.Ports {
		if p.lost() {
			continue
		}
		own := p.MaxParcel()
		if own == 0 {
			return 0
		}
		if size == 0 || own < size {
			size = own
		}
	}
	return size
}

// LostPacking reports whether err is of the packed form alone, so that the raw one may still work.
func LostPacking(err error) bool {
	return errors.Is(err, pack.ErrLost) || errors.Is(err, pipeline.ErrCannotUnpack)
}
