package main

import (
	"cmp"
	"slices"

	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
)

// setup opens every report on a model in a store.
type setup struct {
	Model       string `json:"model"`
	Bytes       int64  `json:"bytes"`
	Device      string `json:"device"`
	DeviceModel string `json:"device_model"`
	VRAM        int64  `json:"vram_budget_bytes"` // of all devices together
	RAM         int64  `json:"ram_budget_bytes"`

	groups  int
	several []deviceSetup // empty with one device
}

type deviceSetup struct {
	Device      string `json:"device"`
	DeviceModel string `json:"device_model"`
	VRAM        int64  `json:"vram_budget_bytes"`
}

// setupOf leaves the model out.
func setupOf(store *tiered.Store) setup {
	status := store.Status()
	s := setup{Device: status.Device, DeviceModel: status.DeviceModel, VRAM: status.Stats.VRAMBudget, RAM: status.Stats.RAMBudget}
	for _, d := range status.Devices {
		s.several = append(s.several, deviceSetup{d.Device, d.DeviceModel, d.Stats.VRAMBudget})
	}
	return s
}

func (s setup) each() []deviceSetup {
	if len(s.several) > 0 {
		return s.several
	}
	return []deviceSetup{{s.Device, s.DeviceModel, s.VRAM}}
}

func (s setup) vramBudgets() (budgets []int64) {
	for _, d := range s.each() {
		budgets = append(budgets, d.VRAM)
	}
	return budgets
}

// smallest returns the device with the least budget, which streams the most.
func (s setup) smallest() deviceSetup {
	return slices.MinFunc(s.each(), func(a, b deviceSetup) int { return cmp.Compare(a.VRAM, b.VRAM) })
}

func (s setup) render(p *page) {
	p.linef("Model    %s, %s in %s", s.Model, size.Format(s.Bytes), count(s.groups, "group"))
	if s.Device == "none" {
		p.linef("Device   none (weights stay in RAM)")
		p.linef("Budget   RAM %s", size.Format(s.RAM))
		return
	}
	for _, d := range s.each() {
		if settings.IsSim(d.Device) {
			d.DeviceModel = simNote
		}
		p.linef("Device   %s (%s)", d.Device, d.DeviceModel)
	}
	if len(s.several) > 0 {
		p.linef("Budgets  VRAM %s in all, RAM %s between them", size.Format(s.VRAM), size.Format(s.RAM))
	} else {
		p.linef("Budgets  VRAM %s, RAM %s", size.Format(s.VRAM), size.Format(s.RAM))
	}
}

const simNote = "simulated in host memory: its timings are not a GPU's"
