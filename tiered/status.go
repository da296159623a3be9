package tiered

import (
	"slices"
	"strconv"

	"github.com/tierstore/tierstore/stats"
)

// Status says where a store's weights are. It marshals to what `tierctl ls --json` prints.
type Status struct {
	Device      string         `json:"device"`
	DeviceModel string         `json:"device_model"`
	Stats       stats.Snapshot `json:"stats"`
	Models      []ModelStatus  `json:"models"`
	Clients     []ClientStatus `json:"clients,omitempty"`
}

// ClientStatus is a process that leases through the socket.
type ClientStatus struct {
	Name        string `json:"name"`
	Leases      int    `json:"leases"`
	MappedBytes int64  `json:"mapped_bytes"` // which cannot go back to the driver without its help
}

func (c ClientStatus) idle() bool { return c.Leases == 0 && c.MappedBytes == 0 }

// ModelStatus counts bytes of weights, without rounding, each under the fastest
// tier that has it. The rest is on disk alone.
type ModelStatus struct {
	Name      string        `json:"name"`
	Path      string        `json:"path"` // empty for published weights
	Bytes     int64         `json:"bytes"`
	VRAMBytes int64         `json:"vram_bytes"`
	RAMBytes  int64         `json:"ram_bytes"`
	Priority  int           `json:"priority"`
	Asleep    bool          `json:"asleep"` // since Sleep, it has not been used or woken
	Groups    []GroupStatus `json:"groups"`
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

// statusBatch is how many blocks or groups Status looks at for one hold of the store's lock.
const statusBatch = 256

// Status returns the models in the order they were loaded. It holds up acquires
// for microseconds at a time, so on a busy store its parts are from slightly different moments.
func (s *Store) Status() Status {
	return s.placer.status()
}

func (s local) status() Status {
	info := s.dev.Info()
	status := Status{Device: info.Name, DeviceModel: info.Model, Stats: s.Stats(), Models: []ModelStatus{}}
	for _, m := range s.loadedModels() {
		status.Models = append(status.Models, m.status())
	}
	for _, b := range s.borrowers.list() {
		status.Clients = append(status.Clients, b.status())
	}
	return status
}

func (s *Store) loadedModels() []*Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(s.models), func(m *Model) bool { return m.unloaded })
}

func (m *Model) status() ModelStatus {
	s := m.store
	status := ModelStatus{Name: m.name, Path: m.source.path, Groups: make([]GroupStatus, len(m.groups))}
	s.mu.Lock()
	status.Priority, status.Asleep = m.priority, m.policy != nil && m.policy.Asleep()
	s.mu.Unlock()

	where, holders := m.blockTiers(), m.holders()
	var total tierBytes
	for i, tier := range where {
		total[tier] += m.layout.Blocks[i].Extents.Bytes()
	}
	status.Bytes, status.VRAMBytes, status.RAMBytes = total.sum(), total[stats.VRAM], total[stats.RAM]
	for i := range m.groups {
		g := &m.groups[i]
		var in tierBytes
		for block, bytes := range m.layout.Pieces(g.Group) {
			in[where[block]] += bytes
		}
		status.Groups[i] = GroupStatus{
			Name: g.Name, Bytes: in.sum(), VRAMBytes: in[stats.VRAM], RAMBytes: in[stats.RAM],
			Tier: max(in.slowest(), s.topTier), Expert: g.Expert, Holders: holders[g],
		}
	}
	s.inBatches(len(m.groups), func(i int) { status.Groups[i].Pinned = m.groups[i].pinned })
	return status
}

// inBatches calls visit for 0 to n-1 with Store.mu held.
func (s *Store) inBatches(n int, visit func(i int)) {
	for start := 0; start < n; start += statusBatch {
		s.mu.Lock()
		for i := start; i < min(start+statusBatch, n); i++ {
			visit(i)
		}
		s.mu.Unlock()
	}
}

// blockTiers returns the fastest tier that has each block.
func (m *Model) blockTiers() []stats.Tier {
	s := m.store
	where := make([]stats.Tier, len(m.blocks))
	s.inBatches(len(where), func(i int) {
		switch b := &m.blocks[i]; {
		case b.filled:
			where[i] = s.topTier
		case b.entry != nil && b.reading == nil:
			where[i] = stats.RAM
		default:
			where[i] = stats.NVMe
		}
	})
	for i, tier := range where {
		if key := m.blocks[i].key; tier == stats.NVMe && s.ram != nil && (s.ram.Has(key) || s.ram.Has(key+1)) {
			where[i] = stats.RAM
		}
	}
	return where
}

func (m *Model) holders() map[*group][]string {
	s := m.store
	s.mu.Lock()
	leases := s.leases()
	s.mu.Unlock()
	holders := map[*group][]string{}
	for _, l := range leases {
		if l.model != m {
			continue
		}
		name := l.consumer.holder()
		for g := range l.each {
			if !slices.Contains(holders[g], name) {
				holders[g] = append(holders[g], name)
			}
		}
	}
	return holders
}

// holder is the consumer's name for an operator.
func (c *Consumer) holder() string {
	if c.client.process != "" {
		return c.client.process + " consumer " + strconv.Itoa(c.client.consumer)
	}
	return "consumer " + strconv.Itoa(c.id)
}

type tierBytes [stats.NVMe + 1]int64

func (t tierBytes) sum() int64 { return t[stats.VRAM] + t[stats.RAM] + t[stats.NVMe] }

func (t tierBytes) slowest() (slowest stats.Tier) {
	for tier, bytes := range t {
		if bytes > 0 {
			slowest = stats.Tier(tier)
		}
	}
	return slowest
}
