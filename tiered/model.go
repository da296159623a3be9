package tiered

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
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
}

// Model is a checkpoint in a store. It is safe for concurrent use.
type Model struct {
	store    *Store
	name     string
	source   *source
	files    []layout.File
	packs    *pack.Set // nil unless packing
	layout   *layout.Layout
	base     vram.Ptr // of the dense range
	blocks   []block
	groups   []group
	byName   map[string]*group
	counters *stats.Model
	identity func() string // its digest

	attachedAs wire.Attached // on a connected store, in the server
	// On a server, guarded by Store.attaching.
	attached   int
	forClients bool // a client had it loaded

	ctx        context.Context // ends when Unload begins
	cancel     context.CancelCauseFunc
	work       sync.WaitGroup // whatever reads its files or fills its memory
	unloading  sync.Mutex
	unreserved bool // guarded by unloading

	// Guarded by Store.mu.
	policy   *prefetch.Model
	priority int
	packing  bool // in the background, or that failed
	unloaded bool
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
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.ctx, func() { cancel(context.Cause(s.ctx)) })() // Close must not wait for an origin
	src, err := openSource(ctx, path, s.opts.reading(opts.Alone, s.counters))
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil, context.Cause(ctx)
	} else if err != nil {
		return nil, err
	}
	if src.path = path; src.remote == nil {
		src.path, _ = filepath.Abs(path) // for other processes, and to be shown
	}
	return s.adopt(ctx, src, opts)
}

// adopt makes a model of src, or closes it.
func (s *Store) adopt(ctx context.Context, src *source, opts LoadOptions) (*Model, error) {
	m := &Model{store: s, source: src}
	err := s.joinPublished(ctx, src, opts.With)
	if err == nil {
		err = m.layOut(opts.Groups)
	}
	m.identity = sync.OnceValue(m.digest)
	if err == nil && s.link != nil {
		err = s.link.attach(ctx, m, opts)
	}
	if err == nil {
		m.openPacks(ctx)
		err = s.register(m, opts)
	}
	if err != nil {
		return nil, errors.Join(err, m.abandon())
	}
	for _, warning := range src.Warnings {
		s.opts.Logger.Warn(warning, "model", text.Safe(m.name))
	}
	return m, nil
}

// enter counts a call that Close must wait for.
func (s *Store) enter() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	s.calls.Add(1)
	return nil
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
		m.blocks[i] = block{model: m, source: layout.Reader{Extents: b.Extents, Files: m.files}, memory: m.layout.Memory(i, m.base)}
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
	m.policy, blocks, groups = m.layout.Declare(s.policy)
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

// Name returns the model's name in its store.
func (m *Model) Name() string { return m.name }

// Info describes the model and its groups.
func (m *Model) Info() *Info {
	info := m.source.info(m.layout.Groups)
	info.Name = m.name
	return info
}

// LeastBudget returns the least budget of the top tier under which each group can be acquired by itself.
func (m *Model) LeastBudget() (bytes int64) {
	for i := range m.groups {
		bytes = max(bytes, m.groups[i].footprint)
	}
	return m.store.leastBudget(bytes)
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

// usable is called with Store.mu held.
func (m *Model) usable() error {
	if err := m.store.usable(); err != nil {
		return err
	}
	if m.unloaded {
		return m.unloadedError()
	}
	return nil
}

// begin counts a call that reads the model's files, and returns a context that also ends with the model.
func (m *Model) begin(ctx context.Context) (_ context.Context, done func(), err error) {
	m.store.mu.Lock()
	defer m.store.mu.Unlock()
	if err := m.usable(); err != nil {
		return nil, nil, err
	}
	m.work.Add(1)
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(m.ctx, func() { cancel(context.Cause(m.ctx)) })
	return ctx, func() {
		stop()
		cancel(nil)
		m.work.Done()
	}, nil
}

func (m *Model) unloadedError() error {
	return fmt.Errorf("the model %s is %w: it was unloaded", quote(m.name), ErrClosed)
}
