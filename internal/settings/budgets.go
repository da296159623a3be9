package settings

import (
	"fmt"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/vram"
)

// MinRAM holds a few of the smallest staging chunks.
const MinRAM = 64 << 10

// CheckRAM refuses a RAM budget that no store can work with.
func CheckRAM(budget int64) error {
	if budget < MinRAM {
		return fmt.Errorf("%w: a RAM budget of %d bytes leaves no room for staging; give at least %s", errs.ErrArgument, budget, size.FormatUp(MinRAM))
	}
	return nil
}

// CheckVRAM refuses a VRAM budget that dev cannot have.
func CheckVRAM(dev vram.Device, budget int64) error {
	if budget < 0 {
		return fmt.Errorf("%w: the VRAM budget is negative", errs.ErrArgument)
	}
	if dev.Info().Host {
		return nil
	}
	_, total, err := dev.Memory()
	if err == nil && budget > total {
		return fmt.Errorf("%w: the VRAM budget of %s exceeds the %s that %s has; lower it",
			errs.ErrArgument, size.Format(budget), size.Format(total), dev.Info().Name)
	}
	return err
}

// DefaultRAM returns half of what the tightest limit leaves free.
func DefaultRAM() (int64, error) {
	mem, err := sysinfo.Memory()
	if err != nil {
		return 0, fmt.Errorf("finding a default RAM budget: %w; set one", err)
	}
	return max(mem.Available/2, MinRAM), nil
}

// VRAMBudgets gives each device the budget or, if that is zero, four fifths of what it has free.
// A GPU that is listed again shares that, and must have room for each time.
func VRAMBudgets(devices []vram.Device, budget int64) ([]int64, error) {
	budgets, listed := make([]int64, len(devices)), map[string]int64{}
	for _, dev := range devices {
		listed[dev.Info().UUID]++
	}
	listed[""] = 1
	for i, dev := range devices {
		info := dev.Info()
		if budgets[i] = budget; budget == 0 && !info.Host {
			free, _, err := dev.Memory()
			if err != nil {
				return nil, err
			}
			if budgets[i] = free / 5 * 4 / listed[info.UUID] / info.Granule * info.Granule; budgets[i] == 0 {
				return nil, fmt.Errorf("%w: %s has %s free; see what holds it with nvidia-smi", vram.ErrOutOfMemory, info.Name, size.Format(free))
			}
		}
		if err := CheckVRAM(dev, budgets[i]); err != nil {
			return nil, err
		}
		if n := listed[info.UUID]; n > 1 {
			if err := CheckVRAM(dev, n*budgets[i]); err != nil {
				return nil, fmt.Errorf("%s is listed %d times, with a budget for each: %w", info.Name, n, err)
			}
		}
	}
	return budgets, nil
}
