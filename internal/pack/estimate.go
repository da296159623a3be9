package pack

import (
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
)

// typicalShare is what packing leaves of trained weights.
var typicalShare = [...]float64{codec.BF16: 0.68, codec.F8E4M3: 0.85, codec.F16: 0.865, codec.F32: 0.84}

// share returns what packing has left of the segment or, while it is missing, is likely to.
func (s *segment) share() float64 {
	if h := s.held.Load(); h != nil {
		return float64(h.Size()) / float64(s.bytes)
	}
	return typicalShare[s.dtype]
}

// missingEstimate returns the likely size of the segments that are missing.
func (s *Set) missingEstimate() (bytes int64) {
	for _, seg := range s.missing() {
		bytes += int64(seg.share() * float64(seg.bytes))
	}
	return bytes
}

// Share returns about what an image of ranges will have of their bytes once all is packed: 1 if it would not gain.
func (s *Set) Share(ranges []Range) float64 {
	var all, saved float64
	for _, r := range ranges {
		all += float64(r.Len)
		for _, p := range s.appendParts(nil, r) {
			if p.run != nil {
				saved += float64(p.Len) * (1 - p.run.segment.share())
			}
		}
	}
	if saved <= (1-worthwhile)*all {
		return 1
	}
	return 1 - saved/all
}

// estimate returns the share of the tensors' bytes that packing is likely to leave: 1 if it has nothing to pack.
func estimate(tensors []checkpoint.Tensor) float64 {
	var all, saved float64
	for _, t := range tensors {
		all += float64(t.Bytes)
		if dtype, ok := packedAs(t); ok {
			saved += float64(t.Bytes) * (1 - typicalShare[dtype])
		}
	}
	return 1 - saved/max(all, 1)
}

// EstimateParcels returns the likely sizes of the tensors' parcels, of at most so many bytes, or nil if packing would not gain.
func EstimateParcels(tensors []checkpoint.Tensor, maxParcel int64) []int64 {
	share := estimate(tensors)
	if share > worthwhile {
		return nil
	}
	var raw int64
	for _, t := range tensors {
		raw += t.Bytes
	}
	packed := int64(share * float64(raw))
	n := ceilDiv(packed, maxParcel)
	return slices.Repeat([]int64{roundUp(packed/n, parcelAlignment)}, int(n))
}
