package tiered

import (
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/stats"
)

// Status says where a store's weights are. It marshals to what `tierctl ls --json` prints.
type Status struct {
	Device      string         `json:"device"`
	DeviceModel string         `json:"device_model"`
	Stats       stats.Snapshot `json:"stats"`
	Models      []ModelStatus  `json:"models"`
	Clients     []ClientStatus `json:"clients,omitempty"`
	// Devices has each of several. The fields above are then their sums, and a model's
	// bytes in RAM are those of the device that has most there.
	Devices []DeviceStatus `json:"devices,omitempty"`
}

// DeviceStatus is one of several devices' part of a [Status].
type DeviceStatus struct {
	Device      string         `json:"device"`
	DeviceModel string         `json:"device_model"`
	Stats       stats.Snapshot `json:"stats"`
	Models      []ModelStatus  `json:"models"`
}

// ClientStatus is a process that leases through the socket.
type ClientStatus struct {
	Name        string `json:"name"`
	Leases      int    `json:"leases"`
	MappedBytes int64  `json:"mapped_bytes"`          // which cannot go back to the driver without its help
	Device      string `json:"device,omitempty"`      // if the store has several
	QuotaBytes  int64  `json:"quota_bytes,omitempty"` // see [Options.ClientVRAM]
	HeldBytes   int64  `json:"held_bytes,omitempty"`  // of that quota, by its leases and pins
}

// ModelStatus counts bytes of weights, without rounding, each under the fastest
// tier that has it. The rest is on disk alone.
type ModelStatus struct {
	Name      string          `json:"name"`
	Path      string          `json:"path"` // empty for published weights
	Bytes     int64           `json:"bytes"`
	VRAMBytes int64           `json:"vram_bytes"`
	RAMBytes  int64           `json:"ram_bytes"`
	Priority  int             `json:"priority"`
	Asleep    bool            `json:"asleep"` // since Sleep, it has not been used or woken
	Groups    []GroupStatus   `json:"groups"`
	Holdings  []HoldingStatus `json:"holdings,omitempty"`
}

// HoldingStatus is a schedule or an expert table of a model.
type HoldingStatus struct {
	Kind      string `json:"kind"`       // "schedule" or "expert table"
	VRAMBytes int64  `json:"vram_bytes"` // that it takes while it is awake
	RAMBytes  int64  `json:"ram_bytes"`
	// Of the weights, by their raw sizes: what stays in VRAM raw, what stays there packed, and the rest.
	RawBytes      int64 `json:"raw_bytes"`
	PackedBytes   int64 `json:"packed_bytes"`
	StreamedBytes int64 `json:"streamed_bytes"`
	LinkBytes     int64 `json:"link_bytes"` // in a schedule's pass
	Yields        bool  `json:"yields,omitempty"`
	Asleep        bool  `json:"asleep,omitempty"`
}

// GroupStatus counts bytes as [ModelStatus] does.
type GroupStatus struct {
	Name      string     `json:"name"`
	Bytes     int64      `json:"bytes"`
	VRAMBytes int64      `json:"vram_bytes"`
	RAMBytes  int64      `json:"ram_bytes"`
	Tier      stats.Tier `json:"tier"` // the slowest that an acquire would need
	Expert    bool       `json:"expert,omitempty"`
	Pinned    bool       `json:"pinned,omitempty"`
	Holders   []string   `json:"holders,omitempty"` // who has a lease on it
}

// Status returns the models in the order they were loaded. It holds up acquires
// for microseconds at a time, so on a busy store its parts are from slightly different moments.
func (s *Store) Status() Status {
	status := s.on.Status()
	return Status{
		status.Device, status.DeviceModel, status.Stats, convert(status.Models, modelStatus),
		convert(status.Clients, func(c backend.ClientStatus) ClientStatus { return ClientStatus(c) }),
		convert(status.Devices, func(d backend.DeviceStatus) DeviceStatus {
			return DeviceStatus{d.Device, d.DeviceModel, d.Stats, convert(d.Models, modelStatus)}
		}),
	}
}

func modelStatus(m backend.ModelStatus) ModelStatus {
	groups := convert(m.Groups, func(g backend.GroupStatus) GroupStatus { return GroupStatus(g) })
	holdings := convert(m.Holdings, func(h backend.HoldingStatus) HoldingStatus { return HoldingStatus(h) })
	return ModelStatus{m.Name, m.Path, m.Bytes, m.VRAMBytes, m.RAMBytes, m.Priority, m.Asleep, groups, holdings}
}
