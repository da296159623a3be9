package remote

import (
	"cmp"
	"context"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// Source is a [File] or an [nvme.File].
type Source interface {
	checkpoint.Source
	Read(spans ...nvme.Span) error
	Version() string
}

// OpenPath opens the checkpoint at a URL or a local path. The caller closes the
// sources. Reads that wait for an origin end with ctx.
func OpenPath(ctx context.Context, path string, opts Options) (*checkpoint.Checkpoint, []Source, error) {
	if !origin.IsURL(path) {
		open, counters := checkpoint.Open[Source], cmp.Or(opts.Counters, stats.New(nil))
		if opts.Alone {
			open = checkpoint.OpenAlone
		}
		return open(ctx, path, func(path string) (Source, error) { return nvme.Open(path, opts.Cache.Mode, counters) })
	}
	m, err := Open(ctx, path, opts)
	if err != nil {
		return nil, nil, err
	}
	context.AfterFunc(ctx, func() { m.Cancel(context.Cause(ctx)) })
	sources := make([]Source, len(m.Files))
	for i, f := range m.Files {
		sources[i] = f
	}
	return m.Checkpoint, sources, nil
}
