package tiered

import (
	"context"
	"fmt"
	"sync"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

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

	lending lending // on a server

	ctx    context.Context // ends when Unload begins
	cancel context.CancelCauseFunc
	work   sync.WaitGroup // whatever reads its files or fills its memory

	unloading struct {
		sync.Mutex
		unreserved bool
	}

	// Guarded by Store.mu.
	policy   *prefetch.Model
	priority int
	packing  bool // in the background, or that failed
	unloaded bool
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
	ctx, stop := endingWith(ctx, m.ctx)
	return ctx, func() {
		stop()
		m.work.Done()
	}, nil
}

func (m *Model) unloadedError() error {
	return fmt.Errorf("the model %s is %w: it was unloaded", quote(m.name), ErrClosed)
}
