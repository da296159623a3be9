package catalog

import (
	"fmt"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/layout"
)

// Group is a caller's definition of a group, as it crosses a socket.
type Group struct {
	Name   string `json:"name"`
	Parts  []Part `json:"parts"`
	Expert bool   `json:"expert,omitempty"`
}

// Part is a tensor, or a slice of one.
type Part struct {
	Tensor string `json:"tensor"`
	Slice  *Slice `json:"slice,omitempty"`
}

// Slice is the indices from Start up to, but not including, Stop in dimension Dim.
type Slice struct {
	Dim   int   `json:"dim"`
	Start int64 `json:"start"`
	Stop  int64 `json:"stop"`
}

// Locate finds a part in the files.
func (src *Source) Locate(p Part) (layout.Item, error) {
	i, ok := src.byName()[p.Tensor]
	if !ok {
		return layout.Item{}, fmt.Errorf("tensor %s %w in %s; `tierctl inspect` lists the names", errs.Quote(p.Tensor), errs.ErrNotFound, src.Name)
	}
	t := &src.Tensors[i]
	item := layout.Item{Name: t.Name, Tensor: i, Shape: t.Shape, Region: t.Whole()}
	if p.Slice != nil {
		var err error
		if item.Region, item.Shape, err = t.Slice(p.Slice.Dim, p.Slice.Start, p.Slice.Stop); err != nil {
			return item, fmt.Errorf("%w: %w", errs.ErrArgument, err)
		}
	}
	return item, nil
}

// Define returns the caller's groups, or the derived ones if there are none.
func (src *Source) Define(defined []Group) ([]layout.Group, error) {
	if len(defined) == 0 {
		return layout.Derive(src.Tensors)
	}
	groups := make([]layout.Group, len(defined))
	names := make(map[string]bool, len(defined))
	for i, d := range defined {
		if d.Name == "" || names[d.Name] {
			return nil, fmt.Errorf("%w: group %d is named %s; give each a name of its own", errs.ErrArgument, i, errs.Quote(d.Name))
		}
		names[d.Name] = true
		groups[i] = layout.Group{Name: d.Name, Expert: d.Expert, Items: make([]layout.Item, len(d.Parts))}
		for j, part := range d.Parts {
			var err error
			if groups[i].Items[j], err = src.Locate(part); err != nil {
				return nil, fmt.Errorf("group %s: %w", errs.Quote(d.Name), err)
			}
		}
	}
	return groups, nil
}
