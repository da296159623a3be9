// Package catalog opens checkpoints and published weights, and groups their tensors into a [Manifest].
// It also writes weights to the cache folder, as a [Draft]. It knows no device and no budget.
package catalog

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/remote"
)

// Source is an open checkpoint, published weights, or both.
type Source struct {
	*checkpoint.Checkpoint
	Path   string   // absolute, or a URL; empty for published weights
	Alone  bool     // only the file at Path was opened
	Keys   []string // of the published weights, whose entries are the last files
	Opened []File
	Remote *remote.Model // nil for local files

	byName func() map[string]int // not to be called until all have joined
}

// File is an [nvme.File], a [remote.File] or an [nvme.Entry].
type File interface {
	layout.File
	Name() string
	Version() string
	Close() error
}

func newSource(ckpt *checkpoint.Checkpoint) *Source {
	src := &Source{Checkpoint: ckpt}
	src.byName = sync.OnceValue(src.index)
	return src
}

// Open reads and validates the headers of the checkpoint at a path or URL.
func Open(ctx context.Context, path string, opts remote.Options) (*Source, error) {
	if origin.IsURL(path) {
		return openRemote(ctx, path, opts)
	}
	ckpt, files, err := remote.OpenPath(ctx, path, opts)
	if err != nil {
		return nil, err
	}
	src := newSource(ckpt)
	src.Path, _ = filepath.Abs(path) // for other processes, and to be shown
	src.Alone = opts.Alone
	for _, f := range files {
		src.Opened = append(src.Opened, f)
	}
	return src, nil
}

func openRemote(ctx context.Context, url string, opts remote.Options) (*Source, error) {
	m, err := remote.Open(ctx, url, opts)
	if errors.Is(err, origin.ErrURL) {
		return nil, fmt.Errorf("%w: %w", errs.ErrArgument, err)
	} else if err != nil {
		return nil, err
	}
	src := newSource(m.Checkpoint)
	src.Path, src.Alone, src.Remote = url, opts.Alone, m
	for _, f := range m.Files {
		src.Opened = append(src.Opened, f)
	}
	return src, nil
}

// EndWith makes reads that wait for an origin end with ctx, since they take no context of their own.
func (src *Source) EndWith(ctx context.Context) {
	if src.Remote != nil {
		context.AfterFunc(ctx, func() { src.Remote.Cancel(context.Cause(ctx)) })
	}
}

// Close closes the files.
func (src *Source) Close() (err error) {
	for _, f := range src.Opened {
		err = errors.Join(err, f.Close())
	}
	return err
}

func (src *Source) index() map[string]int {
	index := make(map[string]int, len(src.Tensors))
	for i := range src.Tensors {
		index[src.Tensors[i].Name] = i
	}
	return index
}

// Version changes with any file. It also covers which file each tensor is taken from, since an index can change that.
func (src *Source) Version() string {
	hash := xxh3.New()
	for _, f := range src.Opened {
		fmt.Fprintln(hash, f.Version())
	}
	var place []byte
	for _, t := range src.Tensors {
		place = binary.AppendVarint(binary.AppendVarint(place[:0], int64(t.File)), t.Offset)
		_, _ = hash.Write(place)
	}
	return fmt.Sprintf("%x", hash.Sum128().Bytes())
}

// ReplacedBy reports whether other was opened by the same names and has other files.
func (src *Source) ReplacedBy(other *Source) bool {
	if src.Path != other.Path || src.Alone != other.Alone {
		return false
	}
	return !src.SameCheckpoint(other) || slices.Equal(src.Keys, other.Keys) && src.Version() != other.Version()
}

// SameCheckpoint leaves out the published weights that have joined either.
func (src *Source) SameCheckpoint(other *Source) bool {
	return slices.EqualFunc(src.Opened[:len(src.Opened)-len(src.Keys)], other.Opened[:len(other.Opened)-len(other.Keys)],
		func(a, b File) bool { return a.Version() == b.Version() })
}

// Deleted reports whether a local checkpoint's path now leads nowhere.
func (src *Source) Deleted() bool {
	if src.Path == "" || src.Remote != nil {
		return false
	}
	_, err := os.Stat(src.Path)
	return errors.Is(err, fs.ErrNotExist)
}
