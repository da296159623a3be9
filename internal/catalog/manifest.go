package catalog

import (
	"encoding/binary"
	"fmt"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/text"
)

// Manifest is a model: its files, groups and blocks. It never changes, and has no addresses.
// The rest of a store names a group or a block by its index here.
type Manifest struct {
	*Source
	*layout.Layout
	Defined []Group // as the caller gave them; nil if they were derived

	// Wide, if not nil, is the same addresses in larger blocks. Those are numbered on from the others, and no client knows of them.
	Wide *layout.Layout

	// Digest is equal for two models if they have the same bytes at the same offsets in the same groups.
	Digest func() string

	files    []layout.File
	versions []string // of each file
	byName   map[string]int
	items    []func() map[string]int // of each group
}

// NewManifest lays a source out for devices of the given granule, and with the room that it is to stream through, if that is not zero.
func NewManifest(src *Source, defined []Group, granule, room int64) (*Manifest, error) {
	groups, err := src.Define(defined)
	if err != nil {
		return nil, err
	}
	m := &Manifest{
		Source: src, Layout: layout.New(src.Tensors, groups, granule), Defined: defined,
		byName: make(map[string]int, len(groups)), items: make([]func() map[string]int, len(groups)),
	}
	m.Wide = m.Widened(room)
	m.Digest = sync.OnceValue(m.digest)
	for _, f := range src.Opened {
		m.files, m.versions = append(m.files, f), append(m.versions, f.Version())
	}
	for i := range groups {
		m.byName[groups[i].Name] = i
		m.items[i] = sync.OnceValue(func() map[string]int { return indexItems(groups[i].Items) })
	}
	return m, nil
}

// Cuts returns the layout, and after it the wide one if there is one.
func (m *Manifest) Cuts() []*layout.Layout {
	if m.Wide == nil {
		return []*layout.Layout{m.Layout}
	}
	return []*layout.Layout{m.Layout, m.Wide}
}

// Repeated is what [Manifest.Item] gives for a name that several of a group's items have.
const Repeated = -1

func indexItems(items []layout.Item) map[string]int {
	index := make(map[string]int, len(items))
	for i := range items {
		if _, repeated := index[items[i].Name]; repeated {
			index[items[i].Name] = Repeated
		} else {
			index[items[i].Name] = i
		}
	}
	return index
}

// Item finds one of a group's items by name.
func (m *Manifest) Item(group int, name string) (index int, ok bool) {
	index, ok = m.items[group]()[name]
	return index, ok
}

// Reader reads extents from the model's files.
func (m *Manifest) Reader(extents layout.Extents) layout.Reader {
	return layout.Reader{Extents: extents, Files: m.files}
}

// Resolve appends the named groups, each once. model is its name for an error.
func (m *Manifest) Resolve(groups []int, model string, names []string) ([]int, error) {
	var seen map[int]bool
	if len(names) > 64 {
		seen = make(map[int]bool, len(names))
	}
	for _, name := range names {
		switch g, ok := m.byName[name]; {
		case !ok:
			return nil, fmt.Errorf("group %s %w in %s, which has %s", errs.Quote(name), errs.ErrNotFound, errs.Quote(model), m.summarize(m.All()))
		case seen == nil && !slices.Contains(groups, g):
			groups = append(groups, g)
		case seen != nil && !seen[g]:
			groups, seen[g] = append(groups, g), true
		}
	}
	return groups, nil
}

// All returns every group.
func (m *Manifest) All() []int {
	all := make([]int, len(m.Groups))
	for i := range all {
		all[i] = i
	}
	return all
}

// Names returns the groups' names.
func (m *Manifest) Names(groups []int) []string {
	names := make([]string, len(groups))
	for i, g := range groups {
		names[i] = m.Groups[g].Name
	}
	return names
}

// Describe names some groups, for a message.
func (m *Manifest) Describe(model string, groups []int) string {
	return fmt.Sprintf("%s of %s", m.summarize(groups), errs.Quote(model))
}

func (m *Manifest) summarize(groups []int) string {
	names := m.Names(groups)
	for i := range names {
		names[i] = text.Safe(names[i])
	}
	return errs.Summarize(names)
}

// Served returns the tensors of those files that have something in a group.
func (m *Manifest) Served() []checkpoint.Tensor {
	used := make([]bool, len(m.files))
	for i := range m.Groups {
		for _, item := range m.Groups[i].Items {
			used[m.Tensors[item.Tensor].File] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(m.Tensors), func(t checkpoint.Tensor) bool { return !used[t.File] })
}

func (m *Manifest) digest() string {
	hash := xxh3.New()
	_, _ = hash.WriteString(m.Version())
	var row []byte
	for i := range m.Groups {
		g := &m.Groups[i]
		row = fmt.Appendf(row[:0], "%q %t %v", g.Name, g.Expert, g.Blocks)
		for _, it := range g.Items {
			for _, n := range []int64{int64(it.Tensor), it.Offset, it.Region.Offset, it.Region.Run, it.Region.Stride, it.Region.Rows} {
				row = binary.AppendVarint(row, n)
			}
		}
		_, _ = hash.Write(row)
	}
	return fmt.Sprintf("%x/%d", hash.Sum128().Bytes(), m.BlockSize)
}

// Content is equal for two blocks, of any models, if they are the same bytes of the same versions of files.
type Content [16]byte

// Content returns that of some extents.
func (m *Manifest) Content(extents layout.Extents) Content {
	return xxh3.Hash128(extents.AppendIdentity(nil, m.versions)).Bytes()
}

// Blank returns a model of one group, which takes so much room and has no bytes.
func (m *Manifest) Blank(name string, bytes int64) *Manifest {
	return &Manifest{Source: newSource(new(checkpoint.Checkpoint)), Layout: m.Layout.Blank(name, bytes)}
}
