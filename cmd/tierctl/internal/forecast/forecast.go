package forecast

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/tiered"
)

// Scenario is a pair of budgets and what a pass is.
type Scenario struct {
	VRAM, RAM int64
	// ExpertsPerToken is how many experts each router picks in a pass, all
	// equally likely. With zero, a pass takes every group, one at a time.
	ExpertsPerToken int

	least int64 // the VRAM of the device with least, if there are several
}

// Traffic is the bytes that a steady pass moves.
type Traffic struct {
	Uploaded int64 `json:"uploaded_bytes_per_pass"`
	Read     int64 `json:"nvme_bytes_per_pass"`
}

// Speeds are in bytes a second. Zero means unknown.
type Speeds struct {
	Link float64 `json:"link_bytes_per_sec,omitempty"`
	Disk float64 `json:"disk_bytes_per_sec,omitempty"`
}

// Seconds returns how long the traffic keeps the link and the disk busy, or zero for an unknown speed.
func (t Traffic) Seconds(s Speeds) (link, disk float64) {
	if s.Link > 0 {
		link = float64(t.Uploaded) / s.Link
	}
	if s.Disk > 0 {
		disk = float64(t.Read) / s.Disk
	}
	return link, disk
}

// Placement divides bytes by the tier that a pass finds them in.
type Placement struct {
	VRAM int64 `json:"vram_bytes"`
	RAM  int64 `json:"ram_bytes"`
	Disk int64 `json:"disk_bytes"`
}

// Plus returns the sum of two placements.
func (p Placement) Plus(q Placement) Placement {
	return Placement{p.VRAM + q.VRAM, p.RAM + q.RAM, p.Disk + q.Disk}
}

// Group is where a group lives.
type Group struct {
	Name   string `json:"name"`
	Bytes  int64  `json:"bytes"`
	Expert bool   `json:"expert,omitempty"`
	Placement
}

// Forecast is a store's steady state.
type Forecast struct {
	Traffic
	Placement Placement `json:"placement"`
	Groups    []Group   `json:"groups"`

	// Of a schedule: what it holds, on the device with least VRAM, and the RAM budget that all of them need.
	Schedule *tiered.HoldingStatus `json:"schedule,omitempty"`
	LeastRAM int64                 `json:"-"`

	busiestLink int64 // of Uploaded, what one device takes at most
	routedRead  int64 // of Read, what depends on a token's choice of experts
}

// top returns the budget of the tier that leases point into.
func (m *Model) top(s Scenario) int64 {
	if m.device.Host {
		return s.RAM
	}
	return s.VRAM
}

// Forecast returns the steady state of a store that holds these models and no
// other. It fails under a budget below [Models.LeastBudget].
func (ms Models) Forecast(ctx context.Context, s Scenario) (*Forecast, error) {
	ms = slices.Clone(ms)
	for i, m := range ms {
		ms[i] = m.cutFor(s)
	}
	flows, err := ms.flows(ctx, s)
	if err != nil {
		return nil, err
	}
	f := &Forecast{Groups: []Group{}}
	for i, m := range ms {
		f.add(m, flows[i], s)
	}
	f.busiestLink = f.Uploaded
	return f, nil
}

// flows returns those of each model's blocks.
func (ms Models) flows(ctx context.Context, s Scenario) ([][]flow, error) {
	flows := make([][]flow, len(ms))
	if ms[0].top(s) >= ms.ResidentBudget() {
		for i, m := range ms {
			flows[i] = make([]flow, len(m.layout.Blocks))
		}
		return flows, nil
	}
	d := ms.newDryStore(s)
	warm, steady := ms.passes(s)
	if err := d.run(ctx, warm); err != nil {
		return nil, err
	}
	if err := d.run(ctx, steady); err != nil {
		return nil, err
	}
	for i := range ms {
		flows[i] = d.flows(i, steady)
	}
	return flows, nil
}

func (f *Forecast) add(m *Model, flows []flow, s Scenario) {
	t := m.traffic(flows)
	f.Uploaded, f.Read = f.Uploaded+t.Uploaded, f.Read+t.Read
	if s.ExpertsPerToken > 0 {
		routed := slices.Clone(flows)
		for i := range routed {
			if !m.layout.Blocks[i].Expert {
				routed[i] = flow{}
			}
		}
		f.routedRead += m.traffic(routed).Read
	}
	for i := range m.layout.Groups {
		g := m.place(i, flows)
		f.Groups, f.Placement = append(f.Groups, g), f.Placement.Plus(g.Placement)
	}
}

// cutFor returns the model in the blocks that a store would give it.
func (m *Model) cutFor(s Scenario) *Model {
	if m.device.Host {
		return m
	}
	cut := *m
	cut.layout = cmp.Or(m.layout.Widened(m.room(Scenario{VRAM: cmp.Or(s.least, s.VRAM)})), m.layout)
	return &cut
}

// passes returns how many passes it takes to settle, and how many to average after that.
func (ms Models) passes(s Scenario) (warm, steady int) {
	if s.ExpertsPerToken == 0 || ms.Experts() == 0 {
		return 3, 4
	}
	round := ms.Experts() / s.ExpertsPerToken // in which an expert comes up once
	return max(6*round, 32), max(2*round, 128)
}

// flow is how a block moves.
type flow struct {
	fetches  float64 // in a pass
	absent   float64 // the share of its uses that find it outside the top tier
	fromDisk float64 // the share of its fetches that RAM cannot serve
}

func (d *dryStore) flows(model, passes int) []flow {
	flows, missRate := make([]flow, len(d.blocks[model])), d.cacheMissRate()
	for i, b := range d.blocks[model] {
		f := &flows[i]
		f.fetches = float64(b.fetches) / float64(passes)
		f.absent = min(f.fetches, 1)
		if b.placed().Expert && d.scenario.ExpertsPerToken > 0 {
			if f.absent = 1; b.policy.Resident() { // experts take turns, so one moment stands for all
				f.absent = 0
			}
		}
		switch b.policy.Home() {
		case prefetch.RAM:
		case prefetch.Disk:
			f.fromDisk = 1
		default:
			f.fromDisk = missRate
		}
	}
	return flows
}

func (m *Model) traffic(flows []flow) Traffic {
	var uploaded, read float64
	for i, f := range flows {
		extents := m.layout.Blocks[i].Extents
		read += f.fetches * f.fromDisk * float64(m.travelling(i, extents.Bytes()))
		if !m.device.Host {
			uploaded += f.fetches * float64(m.travelling(i, extents.Len()))
		}
	}
	return Traffic{int64(math.Ceil(uploaded)), int64(math.Ceil(read))}
}

// place divides a group's bytes among the tiers, block by block.
func (m *Model) place(group int, flows []flow) Group {
	g := &m.layout.Groups[group]
	var absent, onDisk float64
	for block, bytes := range m.layout.Pieces(g) {
		absent += flows[block].absent * float64(bytes)
		onDisk += flows[block].absent * flows[block].fromDisk * float64(bytes)
	}
	p := Placement{VRAM: g.Bytes() - int64(absent), RAM: int64(absent) - int64(onDisk), Disk: int64(onDisk)}
	if m.device.Host {
		p.VRAM, p.RAM = 0, p.VRAM
	}
	return Group{g.Name, g.Bytes(), g.Expert, p}
}
