package tiered

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/internal/trace"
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
	m, err := s.LoadWith(ctx, p.Path, LoadOptions{Name: p.Name, Priority: p.Priority})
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
		return s.change(c, p.Attached, p.Model, func(m *Model) error { return do(m, ctx, p.Groups...) })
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

// warm is Wake for chosen groups.
func (m *Model) warm(ctx context.Context, groups ...string) error {
	if len(groups) == 0 {
		return m.Wake(ctx)
	}
	return m.whileLoaded(ctx, groups, func(l *Lease) error {
		m.store.trace.note(func(w *trace.Writer) { w.Wake(m.name, namesOf(l.groups)) })
		return nil
	})
}

func (s *Store) serveBudget(ctx context.Context, _ *control.Session, p wire.BudgetParams) (b wire.Budgets, err error) {
	vramBytes, err := parseBudget(p.VRAM, func() (int64, error) {
		_, total, err := s.dev.Memory()
		return total, err
	})
	if err != nil {
		return b, err
	}
	ramBytes, err := parseBudget(p.RAM, func() (int64, error) {
		mem, err := sysinfo.Memory()
		return mem.Total, err
	})
	if err == nil && ramBytes > 0 {
		err = checkRAM(ramBytes) // before the other budget changes
	}
	if err == nil && vramBytes > 0 {
		err = s.SetVRAM(ctx, vramBytes)
	}
	if err == nil && ramBytes > 0 {
		err = s.SetRAM(ctx, ramBytes)
	}
	if err != nil {
		return b, err
	}
	now := s.Stats()
	b = wire.Budgets{Device: now.Device, VRAMBudget: now.VRAMBudget, VRAMUsed: now.VRAMUsed, RAMBudget: now.RAMBudget, RAMUsed: now.RAMUsed}
	if vramBytes > 0 && s.ram == nil {
		b.Warnings = append(b.Warnings, "a VRAM budget has no effect on the device none, where weights stay in RAM")
	}
	for _, m := range s.loadedModels() {
		if least := m.LeastBudget(); least > s.top.Budget() {
			b.Warnings = append(b.Warnings, fmt.Sprintf("the largest group of %s cannot be acquired until the %s budget is %s",
				quote(m.name), s.topTier, size.FormatUp(least)))
		}
	}
	return b, nil
}

// parseBudget returns zero for no text. It asks for the total only to take a percentage of it.
func parseBudget(text string, total func() (int64, error)) (int64, error) {
	if text == "" {
		return 0, nil
	}
	budget, err := size.Parse(text)
	switch {
	case err != nil:
		return 0, fmt.Errorf("%w: %w", ErrArgument, err)
	case budget == size.Size{}:
		return 0, fmt.Errorf("%w: a budget must be above zero", ErrArgument)
	case budget.Percent == 0:
		return budget.Bytes, nil
	}
	whole, err := total()
	if err != nil {
		return 0, fmt.Errorf("finding what %s is a share of: %w; give the budget in bytes", budget, err)
	}
	return max(budget.Of(whole), 1), nil
}
