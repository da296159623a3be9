package tiered

import (
	"cmp"
	"context"
	"fmt"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
)

func (s *Store) serveBudget(ctx context.Context, _ *control.Session, p wire.BudgetParams) (b wire.Budgets, err error) {
	vramSize, vramErr := parseBudget(p.VRAM)
	ramSize, ramErr := parseBudget(p.RAM)
	if err := cmp.Or(vramErr, ramErr); err != nil {
		return b, fmt.Errorf("%w: %w", ErrArgument, err)
	}
	r, err := settings.Written{VRAM: vramSize, RAM: ramSize}.Resolve(s.dev)
	if err == nil && r.RAM > 0 {
		err = checkRAM(r.RAM) // before the other budget changes
	}
	if err == nil && r.VRAM > 0 {
		err = s.SetVRAM(ctx, r.VRAM)
	}
	if err == nil && r.RAM > 0 {
		err = s.SetRAM(ctx, r.RAM)
	}
	if err != nil {
		return b, err
	}
	now := s.Stats()
	b = wire.Budgets{Device: now.Device, VRAMBudget: now.VRAMBudget, VRAMUsed: now.VRAMUsed, RAMBudget: now.RAMBudget, RAMUsed: now.RAMUsed}
	if r.VRAM > 0 && s.ram == nil {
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

// parseBudget returns zero for no text.
func parseBudget(text string) (size.Size, error) {
	if text == "" {
		return size.Size{}, nil
	}
	return settings.ParseBudget(text)
}
