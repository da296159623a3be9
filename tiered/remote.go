package tiered

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// ErrOrigin is returned when the hub or object store that holds a model fails or
// refuses. For an absent model the error also matches [io/fs.ErrNotExist], and
// for one that changed since Load, [ErrChanged].
var ErrOrigin = remote.ErrOrigin

// Pull brings all of a remote model into the cache folder, behind any acquires,
// and checks the hashes that its origin publishes. For a local model it does
// nothing. progress, if not nil, hears from several goroutines of each further
// stretch of the files, those that were there already included.
func (m *Model) Pull(ctx context.Context, progress func(bytes int64)) error {
	ctx, done, err := m.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if m.source.remote == nil {
		return nil
	}
	if progress == nil {
		progress = func(int64) {}
	}
	return m.source.remote.Pull(ctx, progress)
}

// reading returns how a store with these options reads checkpoints.
func (o *Options) reading(alone bool, c *stats.Counters) remote.Options {
	return remote.Options{
		Cache:    nvme.CacheOptions{Dir: o.CacheDir, Limit: o.CacheSize, Mode: o.Reads},
		Counters: c, Logger: o.Logger, Alone: alone,
	}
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
