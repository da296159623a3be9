package roster

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/errs"
)

// Model is a manifest under a name, placed on one or more devices.
type Model struct {
	*catalog.Manifest
	Name       string
	Placements backend.Placements

	roster *Roster
	on     backend.Set // of each placement

	ctx       context.Context
	cancel    context.CancelCauseFunc
	work      sync.WaitGroup // calls that read its files
	unloading sync.Mutex

	retired bool // guarded by Roster.mu
}

// Context ends when Unload begins, or with the roster's.
func (m *Model) Context() context.Context { return m.ctx }

// Devices returns those that the model is placed on.
func (m *Model) Devices() backend.Set { return m.on }

// On returns the model's placement on one backend.
func (m *Model) On(b backend.Backend) (backend.Placement, error) {
	if i := slices.Index(m.on, b); i >= 0 {
		return m.Placements[i], nil
	}
	if err := b.Err(); err != nil {
		return nil, err
	}
	return nil, fmt.Errorf("%w: %s was loaded for %s, and not for %s; load it there too", errs.ErrArgument, errs.Quote(m.Name), m.on, b.Name())
}

// Resolve appends the named groups, each once.
func (m *Model) Resolve(groups []int, names []string) ([]int, error) {
	return m.Manifest.Resolve(groups, m.Name, names)
}

// Begin counts a call that reads the model's files, and returns a context that also ends with the model.
func (m *Model) Begin(ctx context.Context) (_ context.Context, done func(), err error) {
	m.roster.mu.Lock()
	defer m.roster.mu.Unlock()
	if err := m.roster.usable(m.on); err != nil {
		return nil, nil, err
	}
	if m.retired {
		return nil, nil, errs.Unloaded(m.Name)
	}
	m.work.Add(1)
	ctx, stop := await.EndingWith(ctx, m.ctx)
	return ctx, func() {
		stop()
		m.work.Done()
	}, nil
}

// Unload changes nothing while the model is leased. After any other error, it can be called again.
func (m *Model) Unload(ctx context.Context) error {
	r := m.roster
	m.unloading.Lock()
	defer m.unloading.Unlock()
	for _, b := range m.on {
		b.Recall(ctx)
	}
	r.mu.Lock()
	listed, err := slices.Contains(r.models, m), m.Placements.Retire()
	m.retired = err == nil
	if r.mu.Unlock(); err != nil || !listed {
		return err
	}

	m.cancel(errs.Unloaded(m.Name))
	m.work.Wait()
	if err := m.Placements.Free(ctx); err != nil {
		return err
	}
	r.mu.Lock()
	r.models = slices.DeleteFunc(r.models, func(other *Model) bool { return other == m })
	r.mu.Unlock()
	return m.Close()
}
