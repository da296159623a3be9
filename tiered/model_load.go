package tiered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// LoadOptions shape a model. The zero value works.
type LoadOptions struct {
	// Name is the model's in errors, metrics and traces. The default comes from
	// the path or key, with a number added if the store has a model of that name.
	Name string
	// Groups, in the order of a pass, replace those derived from tensor names.
	// A tensor may be in several, or in none.
	Groups []Group
	// Priority is as for [Model.SetPriority].
	Priority int
	// With has keys of published weights, whose tensors join the checkpoint's.
	// A name may occur only once. A missing key is an error as for [Store.Find].
	With []string
	// Alone loads only the file at the path, even if it is a shard or holds no tensor.
	Alone bool
	// ForClients hands the model over to the clients of the socket. The store unloads
	// it when its files have been replaced and no client has it, and frees its
	// memory when clients use the same files in other groups.
	ForClients bool
}

// Load reads and validates a checkpoint's headers; weights move when they are
// acquired. The path is a safetensors or GGUF file, any part of a split one, an
// index, a folder, or a repository's folder in the Hugging Face cache. It may also
// be hf://org/name[@revision][/file] or, if package s3 is imported, s3://bucket/prefix.
func (s *Store) Load(ctx context.Context, path string) (*Model, error) {
	return s.LoadWith(ctx, path, LoadOptions{})
}

// LoadWith is Load with options.
func (s *Store) LoadWith(ctx context.Context, path string, opts LoadOptions) (*Model, error) {
	if err := s.enter(); err != nil {
		return nil, err
	}
	defer s.calls.Done()
	ctx, done := endingWith(ctx, s.ctx) // Close must not wait for an origin
	defer done()
	src, err := openSource(ctx, path, s.opts.reading(opts.Alone, s.counters))
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil, context.Cause(ctx)
	} else if err != nil {
		return nil, err
	}
	if src.path, src.alone = path, opts.Alone; src.remote == nil {
		src.path, _ = filepath.Abs(path) // for other processes, and to be shown
	}
	return s.adopt(ctx, src, opts)
}

// adopt makes a model of src, or closes it.
func (s *Store) adopt(ctx context.Context, src *source, opts LoadOptions) (*Model, error) {
	m := &Model{store: s, source: src}
	if opts.ForClients {
		m.lending.keeper = operator
	}
	err := s.joinPublished(ctx, src, opts.With)
	if err == nil {
		err = m.layOut(opts.Groups)
	}
	m.identity = sync.OnceValue(m.digest)
	if err == nil {
		err = s.placer.attach(ctx, m, opts)
	}
	if err == nil {
		m.openPacks(ctx)
		err = s.register(m, opts)
	}
	if err != nil {
		return nil, errors.Join(err, m.abandon())
	}
	if opts.ForClients {
		s.supersede(m)
	}
	for _, warning := range src.Warnings {
		s.opts.Logger.Warn(warning, "model", text.Safe(m.name))
	}
	return m, nil
}

func (m *Model) layOut(defined []Group) error {
	groups, err := m.source.groups(defined)
	if err != nil {
		return err
	}
	dev := m.store.dev
	m.layout = layout.New(m.source.Tensors, groups, dev.Info().Granule)
	if m.layout.DenseSize > 0 {
		if m.base, err = dev.Reserve(m.layout.DenseSize); err != nil {
			return err
		}
	}
	for _, f := range m.source.files {
		m.files = append(m.files, f)
	}
	m.blocks = make([]block, len(m.layout.Blocks))
	for i, b := range m.layout.Blocks {
		m.blocks[i] = block{model: m, source: layout.Reader{Extents: b.Extents, Files: m.files}, memory: declare.Memory(m.layout, i, m.base)}
	}
	m.groups, m.byName = make([]group, len(groups)), make(map[string]*group, len(groups))
	for i := range groups {
		g := &m.groups[i]
		g.Group, g.byName, m.byName[groups[i].Name] = &groups[i], sync.OnceValue(g.index), g
		for _, b := range g.Blocks {
			g.blocks, g.memory = append(g.blocks, &m.blocks[b]), append(g.memory, m.blocks[b].memory)
		}
		g.place, g.footprint = i, vram.Footprint(g.memory)
	}
	return nil
}

func (s *Store) register(m *Model, opts LoadOptions) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	m.name = cmp.Or(opts.Name, m.source.Name)
	for n := 2; slices.ContainsFunc(s.models, func(other *Model) bool { return other.name == m.name }); n++ {
		if opts.Name != "" {
			return fmt.Errorf("%w: the store has a model named %s; unload it, or choose another name", ErrArgument, quote(m.name))
		}
		m.name = fmt.Sprintf("%s#%d", m.source.Name, n)
	}
	m.ctx, m.cancel = context.WithCancelCause(s.ctx)
	m.source.endWith(m.ctx)
	m.counters = s.counters.Model(m.name)
	var blocks []*prefetch.Block
	var groups []*prefetch.Group
	m.policy, blocks, groups = declare.To(s.policy, m.layout)
	for i := range m.blocks {
		s.nextKey += 2 // one for each form
		m.blocks[i].key, m.blocks[i].policy, blocks[i].Ref = s.nextKey, blocks[i], &m.blocks[i]
	}
	for i := range m.groups {
		m.groups[i].policy, groups[i].Ref = groups[i], &m.groups[i]
	}
	m.priority = opts.Priority
	m.policy.SetPriority(m.priority)
	s.models = append(s.models, m)
	s.trace.loaded(m)
	s.noteFirstLoad(0)
	m.packInBackground()
	return nil
}
