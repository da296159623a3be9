package engine

import (
	"maps"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/stats"
)

// statusBatch is how many blocks or groups are looked at for one hold of the engine's lock.
const statusBatch = 256

// Status implements [backend.Backend].
func (e *Engine) Status() backend.Status {
	status := backend.Status{Device: e.name, DeviceModel: e.dev.Info().Model, Stats: e.Stats(), Models: []backend.ModelStatus{}}
	e.mu.Lock()
	placements := slices.DeleteFunc(slices.Clone(e.placements), func(p *Placement) bool { return !p.inUse() })
	accounts := slices.Clone(e.accounts)
	for _, a := range accounts {
		client := backend.ClientStatus{Name: a.name}
		if q := a.quota; q != nil {
			client.QuotaBytes, client.HeldBytes = q.limit, q.held
		}
		status.Clients = append(status.Clients, client)
	}
	e.mu.Unlock()
	for _, p := range placements {
		status.Models = append(status.Models, p.Status())
	}
	for i, a := range accounts {
		status.Clients[i].Leases, status.Clients[i].MappedBytes = a.client.Holdings()
	}
	return status
}

// Leases implements [backend.Backend].
func (e *Engine) Leases() []string {
	e.mu.Lock()
	defer e.mu.Unlock()
	return describe(e.leases())
}

// Status says where the model's bytes are.
func (p *Placement) Status() backend.ModelStatus {
	e, m := p.engine, p.manifest
	status := backend.ModelStatus{Name: p.name, Path: m.Path, Groups: make([]backend.GroupStatus, len(p.groups))}
	e.mu.Lock()
	status.Priority, status.Asleep = p.priority, p.policy != nil && p.policy.Asleep()
	reserved, cut, blocks := p.addHoldings(&status), p.cut, p.blocks
	e.mu.Unlock()

	where, holders := e.blockTiers(blocks), p.holders()
	var total tierBytes
	for i, tier := range where {
		total[tier] += cut.Blocks[i].Extents.Bytes()
	}
	// A reservation's copy counts where it is the faster one, and once however many groups have the item.
	type item struct {
		tensor int
		region checkpoint.Region
	}
	counted := map[item]bool{}
	for i := range cut.Groups {
		g := &cut.Groups[i]
		var in tierBytes
		for j := range g.Items {
			it := item{g.Items[j].Tensor, g.Items[j].Region}
			slowest, ok := reserved[it.tensor]
			if !ok {
				slowest = stats.NVMe
			}
			for block, bytes := range cut.Pieces(&layout.Group{Expert: g.Expert, Items: g.Items[j : j+1], Blocks: g.Blocks}) {
				tier := min(where[block], slowest)
				in[tier] += bytes
				if ok && !counted[it] {
					total[where[block]] -= bytes
					total[tier] += bytes
				}
			}
			if ok {
				counted[it] = true
			}
		}
		status.Groups[i] = backend.GroupStatus{
			Name: g.Name, Bytes: in.sum(), VRAMBytes: in[stats.VRAM], RAMBytes: in[stats.RAM],
			Tier: max(in.slowest(), e.topTier), Expert: g.Expert, Holders: holders[i],
		}
	}
	status.Bytes, status.VRAMBytes, status.RAMBytes = total.sum(), total[stats.VRAM], total[stats.RAM]
	e.inBatches(len(p.groups), func(i int) { status.Groups[i].Pinned = p.groups[i].pinned() })
	return status
}

// addHoldings lists the model's reservations, and returns where those that are awake have its tensors. It is called with Engine.mu held.
func (p *Placement) addHoldings(status *backend.ModelStatus) (tensors map[int]stats.Tier) {
	for _, r := range p.engine.reservations {
		if r.owner != p || r.yields && !r.filled {
			continue
		}
		holdings := r.tenant.Holdings()
		if holdings.Status.Asleep = !r.filled; r.filled {
			if tensors == nil {
				tensors, status.Asleep = map[int]stats.Tier{}, false
			}
			maps.Copy(tensors, holdings.Tensors)
		}
		status.Holdings = append(status.Holdings, holdings.Status)
	}
	return tensors
}

// inBatches calls visit for 0 to n-1 with e.mu held.
func (e *Engine) inBatches(n int, visit func(i int)) {
	for start := 0; start < n; start += statusBatch {
		e.mu.Lock()
		for i := start; i < min(start+statusBatch, n); i++ {
			visit(i)
		}
		e.mu.Unlock()
	}
}

// blockTiers returns the fastest tier that has each block.
func (e *Engine) blockTiers(blocks []block) []stats.Tier {
	where := slices.Repeat([]stats.Tier{stats.NVMe}, len(blocks))
	e.inBatches(len(where), func(i int) {
		if blocks[i].filled {
			where[i] = e.topTier
		}
	})
	for i, tier := range where {
		if tier == stats.NVMe && blocks[i].onHost().InRAM() {
			where[i] = stats.RAM
		}
	}
	return where
}

// holders returns who has a lease on each group.
func (p *Placement) holders() map[int][]string {
	p.engine.mu.Lock()
	leases := p.engine.leases()
	p.engine.mu.Unlock()
	holders := map[int][]string{}
	for _, l := range leases {
		if l.placement != p {
			continue
		}
		for g := range l.each {
			if name := l.consumer.name; !slices.Contains(holders[g.index], name) {
				holders[g.index] = append(holders[g.index], name)
			}
		}
	}
	return holders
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
