package tiered

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/stats"
)

func (s *Store) serveStats(_ context.Context, _ *control.Session, p wire.StatsParams) (stats.Snapshot, error) {
	snapshot := s.Stats()
	if p.Reset {
		s.ResetStats()
	}
	return snapshot, nil
}

func (s *Store) serveLoad(ctx context.Context, _ *control.Session, p wire.LoadParams) (ModelStatus, error) {
	if !filepath.IsAbs(p.Path) && !origin.IsURL(p.Path) {
		return ModelStatus{}, fmt.Errorf("%w: the path %s is relative, and the store has a working folder of its own", ErrArgument, quote(p.Path))
	}
	m, err := s.LoadWith(ctx, p.Path, LoadOptions{Name: p.Name, Priority: p.Priority, ForClients: true})
	if err != nil {
		return ModelStatus{}, err
	}
	return m.status(), nil
}

func (s *Store) serveUnload(ctx context.Context, _ *control.Session, p wire.Target) (any, error) {
	m, err := s.modelNamed(p.Model)
	if err != nil {
		return nil, err
	}
	// Half an unload would hold memory under a name that is no longer listed.
	return nil, m.Unload(context.WithoutCancel(ctx))
}

func (s *Store) serveSleep(ctx context.Context, c *control.Session, p wire.SleepParams) (ModelStatus, error) {
	return s.change(c, p.Attached, p.Model, func(m *Model) error { return m.Sleep(ctx, p.To) })
}

func (s *Store) onModel(do func(*Model, context.Context, ...string) error) control.Method {
	return control.Handle(func(ctx context.Context, c *control.Session, p wire.Target) (ModelStatus, error) {
		return s.change(c, p.Attached, p.Model, func(m *Model) error {
			if p.Attached != 0 {
				m.noteUse(ctx)
			}
			return do(m, ctx, p.Groups...)
		})
	})
}

// change returns the named model's status after do.
func (s *Store) change(c *control.Session, attached uint64, name string, do func(*Model) error) (ModelStatus, error) {
	m, err := s.modelNamed(name)
	if b := sessionOf(c).borrower.Load(); b != nil && attached != 0 {
		m, err = b.model(attached) // its name may be another model's by now
	}
	if err == nil {
		err = do(m)
	}
	if err != nil {
		return ModelStatus{}, err
	}
	return m.status(), nil
}

func (s *Store) modelNamed(name string) (*Model, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var names []string
	for _, m := range s.models {
		if string([]rune(m.name)) == name { // as JSON has it, with U+FFFD for invalid bytes
			return m, nil
		}
		names = append(names, quote(m.name))
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("model %s %w: the store has none", quote(name), ErrNotFound)
	}
	return nil, fmt.Errorf("model %s %w in the store, which has %s", quote(name), ErrNotFound, summarize(names))
}
