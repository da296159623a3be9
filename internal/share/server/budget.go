package server

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
)

func (s *Server) budget(ctx context.Context, c *control.Session, p wire.BudgetParams) (wire.Budgets, error) {
	devices := s.devicesOf(c)
	chosen := devices
	if p.Device != "" {
		i, err := devices.Find(p.Device)
		if err != nil {
			return wire.Budgets{}, err
		}
		chosen = devices[i : i+1]
	}
	if err := setBudgets(ctx, chosen, p); err != nil {
		return wire.Budgets{}, err
	}
	now := devices.Stats()
	b := wire.Budgets{Device: now.Device, VRAMBudget: now.VRAMBudget, VRAMUsed: now.VRAMUsed, RAMBudget: now.RAMBudget, RAMUsed: now.RAMUsed}
	if p.VRAM != "" && devices[0].Device().Info().Host {
		b.Warnings = append(b.Warnings, "a VRAM budget has no effect on the device none, where weights stay in RAM")
	}
	for _, d := range devices {
		if len(devices) > 1 {
			own := d.Stats()
			b.Devices = append(b.Devices, wire.DeviceBudget{Device: d.Name(), VRAMBudget: own.VRAMBudget, VRAMUsed: own.VRAMUsed})
		}
		for _, warning := range s.budgetWarnings(ctx, d) {
			if !slices.Contains(b.Warnings, warning) {
				b.Warnings = append(b.Warnings, warning)
			}
		}
	}
	return b, nil
}

func setBudgets(ctx context.Context, devices backend.Set, p wire.BudgetParams) error {
	vramSize, vramErr := parseBudget(p.VRAM)
	ramSize, ramErr := parseBudget(p.RAM)
	if err := cmp.Or(vramErr, ramErr); err != nil {
		return fmt.Errorf("%w: %w", errs.ErrArgument, err)
	}
	shared, err := settings.Written{RAM: ramSize}.Resolve(nil)
	if err == nil && shared.RAM > 0 {
		err = settings.CheckRAM(shared.RAM) // before the other budget changes
	}
	if err == nil && p.VRAM != "" {
		err = backend.Each(devices, func(d backend.Backend) error {
			own, err := settings.Written{VRAM: vramSize}.Resolve(d.Device())
			if err != nil {
				return err
			}
			return d.SetVRAM(ctx, own.VRAM)
		})
	}
	if err == nil && shared.RAM > 0 {
		err = devices.SetRAM(ctx, shared.RAM)
	}
	return err
}

func (s *Server) budgetWarnings(ctx context.Context, d backend.Backend) (warnings []string) {
	info, tier := d.Device().Info(), stats.VRAM
	if info.Host {
		tier = stats.RAM
	}
	budget, _ := d.Budget(ctx) // an engine's cannot fail
	for _, m := range s.roster.Models() {
		if p, err := m.On(d); err == nil {
			if least := pipeline.LeastBudget(p.Footprint(), d.Scratch(), info.Granule); least > budget {
				warnings = append(warnings, fmt.Sprintf("the largest group of %s cannot be acquired until the %s budget is %s", errs.Quote(m.Name), tier, size.FormatUp(least)))
			}
		}
	}
	return warnings
}

// parseBudget returns zero for no text.
func parseBudget(text string) (size.Size, error) {
	if text == "" {
		return size.Size{}, nil
	}
	return settings.ParseBudget(text)
}
