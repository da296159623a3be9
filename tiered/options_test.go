package tiered_test

import (
	"testing"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestZeroOptionsWork(t *testing.T) {
	r := newRig(t, transformer(t, unit, 2, 1), tiered.Options{})
	r.pass()
	if s := r.store.Stats(); s.RAMBudget <= 0 || (s.Device == "none") != (s.VRAMBudget == 0) {
		t.Errorf("the default budgets: %v", s)
	}
}

func TestDefaultVRAMIsFourFifthsOfWhatIsFree(t *testing.T) {
	dev := newSim(t, vram.SimOptions{Memory: 15 * unit})
	newBuffer(t, dev, 5*unit)
	r := newRig(t, evenLayers(t, 1, 1), tiered.Options{Backend: dev})
	if got := r.store.Stats().VRAMBudget; got != 8*unit {
		t.Errorf("the budget is %d, want %d", got, 8*unit)
	}
}

func TestBadOptions(t *testing.T) {
	dev := newSim(t, vram.SimOptions{Memory: unit})
	for name, c := range map[string]struct {
		opts tiered.Options
		want error
	}{
		"an unknown device":     {tiered.Options{Device: "tpu"}, tiered.ErrNoDevice},
		"an absent GPU":         {tiered.Options{Device: "cuda:4096"}, tiered.ErrNoDevice},
		"two devices":           {tiered.Options{Device: "sim", Backend: dev}, tiered.ErrArgument},
		"negative VRAM":         {tiered.Options{Device: "sim", VRAM: -1}, tiered.ErrArgument},
		"too little RAM":        {tiered.Options{Device: "none", RAM: leastRAM - 1}, tiered.ErrArgument},
		"more VRAM than exists": {tiered.Options{Backend: dev, VRAM: 2 * unit}, tiered.ErrArgument},
		"a device that is full": {tiered.Options{Backend: dev}, tiered.ErrOutOfMemory},
	} {
		t.Run(name, func(t *testing.T) { wantError(t, errorOf(tiered.Open(c.opts)), c.want) })
	}
}
