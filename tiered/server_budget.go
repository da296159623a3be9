package tiered

import (
	"context"
	"fmt"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
)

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

// parseBudget returns zero for no text.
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
	}
	return budget.Budget(total)
}
