package tiered

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/nvme"
)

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

// Inspect reads and validates a checkpoint's headers, with no store or device. The path is as for [Store.Load].
func Inspect(ctx context.Context, path string) (*Info, error) {
	return InspectWith(ctx, path, Options{})
}

// InspectWith is Inspect through the cache folder of opts, which keeps a remote model's headers.
func InspectWith(ctx context.Context, path string, opts Options) (*Info, error) {
	opts.Reads = nvme.Buffered
	src, err := catalog.Open(ctx, path, opts.reading(nil))
	if err != nil {
		return nil, err
	}
	groups, err := layout.Derive(src.Tensors)
	return describe(src, groups), errors.Join(err, src.Close())
}

func describe(src *catalog.Source, groups []layout.Group) *Info {
	info := &Info{
		Name: src.Name, Version: src.Version(), Format: src.Format, Metadata: src.Metadata, Warnings: src.Warnings,
		Tensors: make([]TensorInfo, len(src.Tensors)),
		Groups:  make([]GroupInfo, len(groups)),
	}
	for _, f := range src.Opened {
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
