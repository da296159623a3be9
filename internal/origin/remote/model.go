package remote

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/hub"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// Options say how a checkpoint is read. The zero value works.
type Options struct {
	Cache    nvme.CacheOptions // its Mode is also that of local files
	Counters *stats.Counters
	Logger   *slog.Logger
	Alone    bool // as for [checkpoint.OpenAlone]
}

// Model is a checkpoint at an origin, pinned to one version of each file.
type Model struct {
	*checkpoint.Checkpoint
	Files []*File

	opts    Options
	root    string // the URL that the objects' names follow
	named   string // the file or folder under root that the URL names, if any
	objects map[string]origin.Object
	origin  origin.Origin
	retrier *origin.Retrier
	cache   *nvme.Cache
	gate    gate

	cachedOnly  bool                  // nothing is fetched
	saveListing func(context.Context) // puts the origin's answer in the cache folder

	ctx    context.Context
	cancel context.CancelCauseFunc

	started, flying atomic.Int64 // flights
	earlyBytes      atomic.Int64
	warnUncached    sync.Once
}

// Open pins the model at url, and reads its index and headers. ctx covers only that.
func Open(ctx context.Context, url string, opts Options) (*Model, error) {
	return openWith(ctx, url, opts, func(m *Model, tree checkpoint.Listing) error { return m.readHeaders(ctx, tree) })
}

// openWith pins what is at url, and has read fill in the model's checkpoint and files.
func openWith(ctx context.Context, url string, opts Options, read func(*Model, checkpoint.Listing) error) (*Model, error) {
	opts.Counters = cmp.Or(opts.Counters, stats.New(nil))
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	opts.Cache.Logger = opts.Logger
	m := &Model{opts: opts, cache: nvme.NewCache(opts.Cache, opts.Counters), saveListing: func(context.Context) {}}
	var err error
	if m.origin, err = origin.Open(ctx, url); err == nil {
		m.retrier, err = origin.NewRetrier(m.origin, opts.Counters)
	}
	if err != nil {
		return nil, failure{err: err} // without the URL, which may be a signed one
	}
	url = strings.TrimRight(hub.Canonical(url), "/")
	list, warnings, err := m.list(ctx, url)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), error(failure{url, err}))
	}

	m.ctx, m.cancel = context.WithCancelCause(context.Background())
	stop := context.AfterFunc(ctx, func() { m.Cancel(context.Cause(ctx)) })
	err = read(m, m.adopt(url, list))
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = m.Close() // only read from, and err says more
		return nil, err
	}
	m.Warnings = append(warnings, m.Warnings...)
	return m, nil
}

// adopt makes the listing's objects the model's, and returns them as a tree.
func (m *Model) adopt(url string, list listing) checkpoint.Listing {
	m.root, m.named = strings.TrimSuffix(url, "/"+list.File), list.File
	_, name, _ := strings.Cut(m.root, "://")
	name, _, _ = strings.Cut(name, "@")
	tree := checkpoint.Listing{Root: m.root, Name: name, Path: list.File, Alone: m.opts.Alone}
	m.objects = make(map[string]origin.Object, len(list.Objects))
	for _, o := range list.Objects {
		if fs.ValidPath(o.Name) && o.Name != "." && o.Size >= 0 {
			tree.Files, m.objects[o.Name] = append(tree.Files, o.Name), o
		}
	}
	return tree
}

func (m *Model) readHeaders(ctx context.Context, tree checkpoint.Listing) (err error) {
	m.Checkpoint, m.Files, err = checkpoint.OpenListed(ctx, tree, func(name string) (*File, error) {
		return m.newFile(m.objects[name]), nil
	})
	return err
}

// Close closes the model's files.
func (m *Model) Close() (err error) {
	for _, f := range m.Files {
		err = errors.Join(err, f.Close())
	}
	return err
}

// Cancel makes reads that wait for the origin fail with cause, now and from now on.
func (m *Model) Cancel(cause error) { m.cancel(cause) }
