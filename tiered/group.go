package tiered

import "github.com/tierstore/tierstore/internal/catalog"

// Group defines a group. Its parts lie in order, each at the next multiple of
// 256 bytes, unless an earlier dense group has placed that whole tensor. So parts
// whose sizes are multiples of 256 can be viewed as their concatenation.
type Group struct {
	Name  string `json:"name"`
	Parts []Part `json:"parts"`
	// Expert marks a group that the data chooses, so that it is kept by how
	// often it is used and not by its place in a pass. Its address can change
	// from lease to lease.
	Expert bool `json:"expert,omitempty"`
}

// Part is a tensor, or a slice of it along one dimension. A slice is delivered contiguous.
type Part struct {
	Tensor string `json:"tensor"`
	// Slice, if not nil, keeps part of one dimension.
	Slice *Slice `json:"slice,omitempty"`
}

// Slice is the indices from Start up to, but not including, Stop in dimension Dim.
type Slice struct {
	Dim   int   `json:"dim"`
	Start int64 `json:"start"`
	Stop  int64 `json:"stop"`
}

func (p Part) internal() catalog.Part {
	return catalog.Part{Tensor: p.Tensor, Slice: (*catalog.Slice)(p.Slice)}
}

func (g Group) internal() catalog.Group {
	return catalog.Group{Name: g.Name, Expert: g.Expert, Parts: convert(g.Parts, Part.internal)}
}

// convert keeps nil and empty apart, as JSON does.
func convert[From, To any](from []From, to func(From) To) []To {
	if from == nil {
		return nil
	}
	converted := make([]To, len(from))
	for i := range from {
		converted[i] = to(from[i])
	}
	return converted
}
