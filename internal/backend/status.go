package backend

import (
	"slices"

	"github.com/tierstore/tierstore/stats"
)

// Status says where weights are, as it crosses a socket. Package tiered documents its fields.
type Status struct {
	Device      string         `json:"device"`
	DeviceModel string         `json:"device_model"`
	Stats       stats.Snapshot `json:"stats"`
	Models      []ModelStatus  `json:"models"`
	Clients     []ClientStatus `json:"clients,omitempty"`
	Devices     []DeviceStatus `json:"devices,omitempty"`
}

// DeviceStatus is one of several devices' part of a Status.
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
	MappedBytes int64  `json:"mapped_bytes"`
	Device      string `json:"device,omitempty"`
	QuotaBytes  int64  `json:"quota_bytes,omitempty"`
	HeldBytes   int64  `json:"held_bytes,omitempty"`
}

// ModelStatus counts a model's bytes by tier.
type ModelStatus struct {
	Name      string          `json:"name"`
	Path      string          `json:"path"`
	Bytes     int64           `json:"bytes"`
	VRAMBytes int64           `json:"vram_bytes"`
	RAMBytes  int64           `json:"ram_bytes"`
	Priority  int             `json:"priority"`
	Asleep    bool            `json:"asleep"`
	Groups    []GroupStatus   `json:"groups"`
	Holdings  []HoldingStatus `json:"holdings,omitempty"`
}

// HoldingStatus is a schedule or an expert table.
type HoldingStatus struct {
	Kind          string `json:"kind"`
	VRAMBytes     int64  `json:"vram_bytes"`
	RAMBytes      int64  `json:"ram_bytes"`
	RawBytes      int64  `json:"raw_bytes"`
	PackedBytes   int64  `json:"packed_bytes"`
	StreamedBytes int64  `json:"streamed_bytes"`
	LinkBytes     int64  `json:"link_bytes"`
	Yields        bool   `json:"yields,omitempty"`
	Asleep        bool   `json:"asleep,omitempty"`
}

// GroupStatus counts a group's bytes by tier.
type GroupStatus struct {
	Name      string     `json:"name"`
	Bytes     int64      `json:"bytes"`
	VRAMBytes int64      `json:"vram_bytes"`
	RAMBytes  int64      `json:"ram_bytes"`
	Tier      stats.Tier `json:"tier"`
	Expert    bool       `json:"expert,omitempty"`
	Pinned    bool       `json:"pinned,omitempty"`
	Holders   []string   `json:"holders,omitempty"`
}

// Plus adds the same model's status on another device. They share RAM, so that does not add up.
func (m ModelStatus) Plus(other ModelStatus) ModelStatus {
	if len(m.Groups) != len(other.Groups) { // the name has passed to another model in between
		return m
	}
	m.VRAMBytes, m.RAMBytes, m.Asleep = m.VRAMBytes+other.VRAMBytes, max(m.RAMBytes, other.RAMBytes), m.Asleep && other.Asleep
	m.Groups, m.Holdings = slices.Clone(m.Groups), slices.Concat(m.Holdings, other.Holdings)
	for i, more := range other.Groups {
		g := &m.Groups[i]
		g.VRAMBytes, g.RAMBytes = g.VRAMBytes+more.VRAMBytes, max(g.RAMBytes, more.RAMBytes)
		g.Tier, g.Pinned, g.Holders = max(g.Tier, more.Tier), g.Pinned || more.Pinned, slices.Concat(g.Holders, more.Holders)
	}
	return m
}
