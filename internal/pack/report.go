package pack

import (
	"maps"
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
)

// Report gives the size of all of a model's tensors. Those that are not packed, or not yet, count at their own size.
type Report struct {
	Bytes        int64   `json:"bytes"`
	PackedBytes  int64   `json:"packed_bytes"` // indexes included
	DTypes       []DType `json:"dtypes"`       // by name
	Segments     int     `json:"segments"`     // missing ones included
	MissingBytes int64   `json:"-"`            // the raw bytes that Pack has yet to do
}

// DType is one dtype's part of a Report.
type DType struct {
	Name        string `json:"dtype"`
	Bytes       int64  `json:"bytes"`
	PackedBytes int64  `json:"packed_bytes"`
}

// Report says how far packing has come.
func (s *Set) Report() Report {
	r := Report{DTypes: []DType{}, Segments: len(s.segments)}
	var saved int64
	for _, seg := range s.segments {
		if h := seg.held.Load(); h != nil {
			saved += seg.bytes - h.Size()
		} else {
			r.MissingBytes += seg.bytes
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.bytes)) {
		d := DType{name, s.bytes[name], s.bytes[name]}
		if slices.Contains(codec.Packed.DTypes, name) {
			d.PackedBytes -= saved
		}
		r.DTypes, r.Bytes, r.PackedBytes = append(r.DTypes, d), r.Bytes+d.Bytes, r.PackedBytes+d.PackedBytes
	}
	return r
}

// typicalShare is what packing leaves of trained BF16 weights.
const typicalShare = 0.68

// Estimate returns the share of the tensors' bytes that packing is likely to leave: 1 if it has nothing to pack.
func Estimate(tensors []checkpoint.Tensor) float64 {
	var all, packed float64
	for _, t := range tensors {
		all += float64(t.Bytes)
		if packable(t) {
			packed += float64(t.Bytes)
		}
	}
	if packed == 0 {
		return 1
	}
	return 1 - packed/all*(1-typicalShare)
}

// EstimateParcels returns the likely sizes of the tensors' parcels, of at most so many bytes, or nil if packing would not gain.
func EstimateParcels(tensors []checkpoint.Tensor, maxParcel int64) []int64 {
	share := Estimate(tensors)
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
