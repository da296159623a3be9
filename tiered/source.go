package tiered

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/remote"
)

// source is an open checkpoint, published weights, or both.
type source struct {
	keys []string // of the published weights among the files
	*checkpoint.Checkpoint
	path   string // absolute; empty for published weights
	alone  bool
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

func openRemote(ctx context.Context, url string, opts remote.Options) (*source, error) {
	m, err := remote.Open(ctx, url, opts)
	if errors.Is(err, origin.ErrURL) {
		return nil, fmt.Errorf("%w: %w", ErrArgument, err)
	} else if err != nil {
		return nil, err
	}
	src := newSource(m.Checkpoint)
	src.remote = m
	for _, f := range m.Files {
		src.files = append(src.files, f)
	}
	return src, nil
}

// endWith makes reads that wait for an origin end with ctx, since they take no context of their own.
func (src *source) endWith(ctx context.Context) {
	if src.remote != nil {
		context.AfterFunc(ctx, func() { src.remote.Cancel(context.Cause(ctx)) })
	}
}
