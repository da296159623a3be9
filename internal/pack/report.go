package pack

import (
	"maps"
	"slices"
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
	saved := map[string]int64{}
	for _, seg := range s.segments {
		if h := seg.held.Load(); h != nil {
			saved[seg.dtype.String()] += seg.bytes - h.Size()
		} else {
			r.MissingBytes += seg.bytes
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.bytes)) {
		d := DType{name, s.bytes[name], s.bytes[name] - saved[name]}
		r.DTypes, r.Bytes, r.PackedBytes = append(r.DTypes, d), r.Bytes+d.Bytes, r.PackedBytes+d.PackedBytes
	}
	return r
}
