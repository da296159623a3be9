package tiered

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/nvme"
)

// TensorInfo describes a tensor, or a slice of one. Shape must not be modified.
type TensorInfo struct {
	Name  string  `json:"name"`
	DType string  `json:"dtype"` // as its format spells it: "BF16", "Q4_K"
	Shape []int64 `json:"shape"` // outermost first, for GGUF too
	Bytes int64   `json:"bytes"`
}

// GroupInfo describes a group.
type GroupInfo struct {
	Name    string `json:"name"`
	Bytes   int64  `json:"bytes"`
	Tensors int    `json:"tensors"`
	Expert  bool   `json:"expert,omitempty"`
}

// Info describes a checkpoint. Its names and metadata are as the files have
// them, so they may hold anything, terminal escapes included.
type Info struct {
	Name     string            `json:"name"`
	Version  string            `json:"version"` // changes when any of the files does
	Format   string            `json:"format"`
	Files    []string          `json:"files"`
	Bytes    int64             `json:"bytes"` // of all tensors
	Tensors  []TensorInfo      `json:"tensors"`
	Groups   []GroupInfo       `json:"groups"` // in the likely order of a pass
	Metadata map[string]string `json:"metadata,omitempty"`
	Warnings []string          `json:"warnings,omitempty"`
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

// Inspect reads and validates a checkpoint's headers, with no store or device. The path is as for [Store.Load].
func Inspect(ctx context.Context, path string) (*Info, error) {
	return InspectWith(ctx, path, Options{})
}

// InspectWith is Inspect through the cache folder of opts, which keeps a remote model's headers.
func InspectWith(ctx context.Context, path string, opts Options) (*Info, error) {
	opts.Reads = nvme.Buffered
	src, err := openSource(ctx, path, opts.reading(false, nil))
	if err != nil {
		return nil, err
	}
	groups, err := layout.Derive(src.Tensors)
	return src.info(groups), errors.Join(err, src.close())
}

// source is an open checkpoint, published weights, or both.
type source struct {
	keys []string // of the published weights among the files
	*checkpoint.Checkpoint
	path   string // absolute; empty for published weights
	files  []sourceFile
	remote *remote.Model         // nil for local files
	byName func() map[string]int // not to be called until all have joined
}

// sourceFile is an [nvme.File], a [remote.File] or an [nvme.Entry].
type sourceFile interface {
	layout.File
	Name() string
	Version() string
	Close() error
}

func newSource(ckpt *checkpoint.Checkpoint) *source {
	src := &source{Checkpoint: ckpt}
	src.byName = sync.OnceValue(src.index)
	return src
}

func openSource(ctx context.Context, path string, opts remote.Options) (*source, error) {
	if origin.IsURL(path) {
		return openRemote(ctx, path, opts)
	}
	ckpt, files, err := remote.OpenPath(ctx, path, opts)
	if err != nil {
		return nil, err
	}
	src := newSource(ckpt)
	for _, f := range files {
		src.files = append(src.files, f)
	}
	return src, nil
}

func (src *source) index() map[string]int {
	index := make(map[string]int, len(src.Tensors))
	for i := range src.Tensors {
		index[src.Tensors[i].Name] = i
	}
	return index
}

// version also covers which file each tensor is taken from, since an index can change that.
func (src *source) version() string {
	hash := xxh3.New()
	for _, f := range src.files {
		fmt.Fprintln(hash, f.Version())
	}
	var place []byte
	for _, t := range src.Tensors {
		place = binary.AppendVarint(binary.AppendVarint(place[:0], int64(t.File)), t.Offset)
		_, _ = hash.Write(place)
	}
	return fmt.Sprintf("%x", hash.Sum128().Bytes())
}

func (src *source) close() (err error) {
	for _, f := range src.files {
		err = errors.Join(err, f.Close())
	}
	return err
}

func (src *source) info(groups []layout.Group) *Info {
	info := &Info{
		Name: src.Name, Version: src.version(), Format: src.Format, Metadata: src.Metadata, Warnings: src.Warnings,
		Tensors: make([]TensorInfo, len(src.Tensors)),
		Groups:  make([]GroupInfo, len(groups)),
	}
	for _, f := range src.files {
		info.Files = append(info.Files, f.Name())
	}
	for i, t := range src.Tensors {
		info.Tensors[i] = TensorInfo{t.Name, t.DType, t.Shape, t.Bytes}
		info.Bytes += t.Bytes
	}
	for i := range groups {
		g := &groups[i]
		info.Groups[i] = GroupInfo{g.Name, g.Bytes(), len(g.Items), g.Expert}
	}
	return info
}

// locate finds a part in the files.
func (src *source) locate(p Part) (layout.Item, error) {
	i, ok := src.byName()[p.Tensor]
	if !ok {
		return layout.Item{}, fmt.Errorf("tensor %s %w in %s; `tierctl inspect` lists the names", quote(p.Tensor), ErrNotFound, src.Name)
	}
	t := &src.Tensors[i]
	item := layout.Item{Name: t.Name, Tensor: i, Shape: t.Shape, Region: t.Whole()}
	if p.Slice != nil {
		var err error
		if item.Region, item.Shape, err = t.Slice(p.Slice.Dim, p.Slice.Start, p.Slice.Stop); err != nil {
			return item, fmt.Errorf("%w: %w", ErrArgument, err)
		}
	}
	return item, nil
}

// groups returns the caller's groups, or the derived ones if there are none.
func (src *source) groups(defined []Group) ([]layout.Group, error) {
	if len(defined) == 0 {
		return layout.Derive(src.Tensors)
	}
	groups := make([]layout.Group, len(defined))
	names := make(map[string]bool, len(defined))
	for i, d := range defined {
		if d.Name == "" || names[d.Name] {
			return nil, fmt.Errorf("%w: group %d is named %s; give each a name of its own", ErrArgument, i, quote(d.Name))
		}
		names[d.Name] = true
		groups[i] = layout.Group{Name: d.Name, Expert: d.Expert, Items: make([]layout.Item, len(d.Parts))}
		for j, part := range d.Parts {
			var err error
			if groups[i].Items[j], err = src.locate(part); err != nil {
				return nil, fmt.Errorf("group %s: %w", quote(d.Name), err)
			}
		}
	}
	return groups, nil
}

func quote(name string) string { return `"` + text.Safe(name) + `"` }

// summarize joins the first few of many names.
func summarize(names []string) string {
	const most = 6
	if len(names) > most {
		names = append(slices.Clip(names[:most]), fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(names, ", ")
}
