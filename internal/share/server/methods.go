package server

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/stats"
)

func (s *Server) stats(_ context.Context, c *control.Session, p wire.StatsParams) (stats.Snapshot, error) {
	devices := s.devicesOf(c)
	snapshot := devices.Stats()
	if p.Reset {
		devices.ResetStats()
	}
	return snapshot, nil
}

func (s *Server) load(ctx context.Context, _ *control.Session, p wire.LoadParams) (backend.ModelStatus, error) {
	if !filepath.IsAbs(p.Path) && !origin.IsURL(p.Path) {
		return backend.ModelStatus{}, fmt.Errorf("%w: the path %s is relative, and the store has a working folder of its own", errs.ErrArgument, errs.Quote(p.Path))
	}
	m, err := s.roster.Load(ctx, p.Path, roster.Request{Request: backend.Request{Name: p.Name, Priority: p.Priority}, On: s.roster.Backends})
	if err != nil {
		return backend.ModelStatus{}, err
	}
	s.HandOver(m)
	return statusOf(m), nil
}

func (s *Server) unload(ctx context.Context, _ *control.Session, p wire.Target) (any, error) {
	m, err := s.modelNamed(p.Model)
	if err != nil {
		return nil, err
	}
	// Half an unload would hold memory under a name that is no longer listed.
	return nil, m.Unload(context.WithoutCancel(ctx))
}

func (s *Server) sleep(ctx context.Context, c *control.Session, p wire.SleepParams) (backend.ModelStatus, error) {
	return s.change(c, p.Attached, p.Model, func(_ *roster.Model, ps backend.Placements) error { return ps.Sleep(ctx, p.To) })
}

func (s *Server) onGroups(do func(backend.Placements, context.Context, []int) error) control.Method {
	return control.Handle(func(ctx context.Context, c *control.Session, p wire.Target) (backend.ModelStatus, error) {
		return s.change(c, p.Attached, p.Model, func(m *roster.Model, ps backend.Placements) error {
			groups, err := m.Resolve(nil, p.Groups)
			if err != nil {
				return err
			}
			if p.Attached != 0 {
				s.noteUse(ctx, m)
			}
			return do(ps, ctx, groups)
		})
	})
}

// change returns a model's status after do. A borrower changes it on its own device and account, and an operator on all.
func (s *Server) change(c *control.Session, attached uint64, name string, do func(*roster.Model, backend.Placements) error) (backend.ModelStatus, error) {
	b := sessionOf(c).borrower.Load()
	m, err := s.modelNamed(name)
	if b != nil && attached != 0 {
		m, _, err = b.model(attached) // its name may be another model's by now
	}
	if err != nil {
		return backend.ModelStatus{}, err
	}
	on := m.Placements
	if b != nil {
		p, err := m.On(b.engine)
		if err != nil {
			return backend.ModelStatus{}, err
		}
		on = backend.Placements{b.account.On(p)}
	}
	if err := do(m, on); err != nil {
		return backend.ModelStatus{}, err
	}
	return statusOf(m), nil
}

func statusOf(m *roster.Model) backend.ModelStatus {
	status := m.Placements[0].(*engine.Placement).Status()
	for _, p := range m.Placements[1:] {
		status = status.Plus(p.(*engine.Placement).Status())
	}
	return status
}

func (s *Server) modelNamed(name string) (*roster.Model, error) {
	models := s.roster.Models()
	var names []string
	for _, m := range models {
		if string([]rune(m.Name)) == name { // as JSON has it, with U+FFFD for invalid bytes
			return m, nil
		}
		names = append(names, errs.Quote(m.Name))
	}
	for _, m := range slices.Backward(models) {
		if s.shelf.of(m).succeeds == name && name != "" {
			return m, nil
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("model %s %w: the store has none", errs.Quote(name), errs.ErrNotFound)
	}
	return nil, fmt.Errorf("model %s %w in the store, which has %s", errs.Quote(name), errs.ErrNotFound, errs.Summarize(names))
}
