package tiered

import (
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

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

type group struct {
	*layout.Group
	blocks    []*block
	memory    []*vram.Block
	footprint int64
	place     int // in the model
	policy    *prefetch.Group
	byName    func() map[string]int // item by name; -1 if several have it

	// Guarded by Store.mu.
	pinned     bool
	prefetched bool   // fetched ahead, and not acquired since
	fetchedIn  uint64 // the grant that last fetched it on demand
}

func (g *group) index() map[string]int {
	index := make(map[string]int, len(g.Items))
	for i := range g.Items {
		if _, repeated := index[g.Items[i].Name]; repeated {
			index[g.Items[i].Name] = -1
		} else {
			index[g.Items[i].Name] = i
		}
	}
	return index
}

// resolve appends the named groups, each once.
func (m *Model) resolve(groups []*prefetch.Group, s *Store, names []string) ([]*prefetch.Group, error) {
	if m == nil || m.store != s {
		return nil, fmt.Errorf("%w: the model is not one of this store's", ErrArgument)
	}
	var seen map[*group]bool
	if len(names) > 64 {
		seen = make(map[*group]bool, len(names))
	}
	for _, name := range names {
		switch g := m.byName[name]; {
		case g == nil:
			return nil, m.unknownGroup(name)
		case seen == nil && !slices.Contains(groups, g.policy):
			groups = append(groups, g.policy)
		case seen != nil && !seen[g]:
			groups, seen[g] = append(groups, g.policy), true
		}
	}
	return groups, nil
}

func (m *Model) unknownGroup(name string) error {
	names := make([]string, len(m.groups))
	for i := range m.groups {
		names[i] = text.Safe(m.groups[i].Name)
	}
	return fmt.Errorf("group %s %w in %s, which has %s", quote(name), ErrNotFound, quote(m.name), summarize(names))
}

func (m *Model) orAll(names []string) []string {
	if len(names) > 0 {
		return names
	}
	all := make([]string, len(m.groups))
	for i := range m.groups {
		all[i] = m.groups[i].Name
	}
	return all
}

func namesOf(groups []*prefetch.Group) []string {
	names := make([]string, len(groups))
	for i, g := range groups {
		names[i] = g.Ref.(*group).Name
	}
	return names
}
