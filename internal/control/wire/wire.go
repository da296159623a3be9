// Package wire names the methods of a store's control socket, and gives their
// parameters. docs/reference/protocol.md says what each does.
package wire

import (
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/stats"
)

// Versions are those that this build speaks.
var Versions = control.Versions{Min: 1, Max: 1}

// The methods.
const (
	Stats      = "stats"
	Status     = "status"
	Load       = "load"
	Unload     = "unload"
	Warm       = "warm"
	Pin        = "pin"
	Unpin      = "unpin"
	Sleep      = "sleep"
	Wake       = "wake"
	Budget     = "budget"
	StartTrace = "trace.start"
	StopTrace  = "trace.stop"
)

// StatsParams are for Stats.
type StatsParams struct {
	Reset bool `json:"reset,omitempty"` // after the snapshot
}

// LoadParams are for Load.
type LoadParams struct {
	Path     string `json:"path"` // absolute, or a URL
	Name     string `json:"name,omitempty"`
	Priority int    `json:"priority,omitempty"`
}

// Target is a model, or some of its groups.
type Target struct {
	Attached uint64   `json:"attached,omitempty"` // in place of the name, what Attach gave
	Model    string   `json:"model"`
	Groups   []string `json:"groups,omitempty"`
}

// SleepParams are for Sleep.
type SleepParams struct {
	Attached uint64     `json:"attached,omitempty"` // in place of the name, what Attach gave
	Model    string     `json:"model"`
	To       stats.Tier `json:"to"`
}

// BudgetParams are sizes such as "8GiB" or "50%". An empty one changes nothing.
type BudgetParams struct {
	VRAM string `json:"vram,omitempty"`
	RAM  string `json:"ram,omitempty"`
	// Device is the one whose VRAM budget is meant. The default is a borrower's own, and else each.
	Device string `json:"device,omitempty"`
}

// Budgets is the answer to Budget.
type Budgets struct {
	Device     string   `json:"device"`
	VRAMBudget int64    `json:"vram_budget_bytes"`
	VRAMUsed   int64    `json:"vram_used_bytes"`
	RAMBudget  int64    `json:"ram_budget_bytes"`
	RAMUsed    int64    `json:"ram_used_bytes"`
	Warnings   []string `json:"warnings,omitempty"`
	// Devices has each of several. The VRAM figures above are then their sums.
	Devices []DeviceBudget `json:"devices,omitempty"`
}

// DeviceBudget is one device's part of Budgets.
type DeviceBudget struct {
	Device     string `json:"device"`
	VRAMBudget int64  `json:"vram_budget_bytes"`
	VRAMUsed   int64  `json:"vram_used_bytes"`
}
