package tiered

import (
	"context"

	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/stats"
)

// Model is a checkpoint in a store. It is safe for concurrent use.
//
// It is placed on each device of the store that loaded it, and its methods act on them all.
type Model struct {
	store *core
	model *roster.Model
}

// Name returns the model's name in its store.
func (m *Model) Name() string { return m.model.Name }

// Info describes the model and its groups.
func (m *Model) Info() *Info {
	info := describe(m.model.Source, m.model.Groups)
	info.Name = m.Name()
	return info
}

// LeastBudget returns the least budget of the top tier under which each group can be acquired by itself.
func (m *Model) LeastBudget() int64 {
	return pipeline.LeastBudget(m.model.Placements[0].Footprint(), m.model.Devices()[0].Scratch(), m.model.Granule)
}

// Pin loads the groups, or with none named the whole model, and keeps them in
// the top tier until Unpin or Unload. It is all or nothing, and does not nest.
// Using pinned groups still takes a lease.
//
// If leases fill the budget, Pin waits for their release. It cannot tell whose
// they are, so release your own first.
func (m *Model) Pin(ctx context.Context, groups ...string) error {
	named, err := m.model.Resolve(nil, groups)
	if err != nil {
		return err
	}
	return public(m.model.Placements.Pin(ctx, named))
}

// Unpin lets the groups, or with none named the whole model, be evicted again.
func (m *Model) Unpin(groups ...string) error {
	named, err := m.model.Resolve(nil, groups)
	if err != nil {
		return err
	}
	return m.model.Placements.Unpin(named)
}

// Sleep moves the model down to [stats.RAM] or [stats.NVMe], and returns its
// device memory to the driver. Pinned groups stay where they are. RAM takes as
// much as it has room for, and keeps it while running models do not need that.
// With the device none, the model is in RAM already and only NVMe frees memory.
//
// A leased model gives an [ErrLeased]. A sleeping one can still be acquired.
func (m *Model) Sleep(ctx context.Context, to stats.Tier) error {
	return m.model.Placements.Sleep(ctx, to)
}

// Wake brings the model to the top tier, and returns when it is there. Dense
// groups come back at the addresses they had. If it does not all fit beside
// what is leased and pinned, the dense groups come first, in order.
func (m *Model) Wake(ctx context.Context) error { return public(m.model.Placements.Wake(ctx, nil)) }

// SetPriority says whose weights go first when room is needed: those of the
// lowest priority, which is zero at first. Every model is still served, since
// any acquire may evict whatever is neither leased nor pinned.
func (m *Model) SetPriority(priority int) error { return m.model.Placements.SetPriority(priority) }

// Pack packs what the cache folder lacks of the model, at full speed, and returns
// when the store can use it. It needs [Options.Pack], which without this call
// packs in the background. progress, if not nil, hears of each further
// stretch of bytes. On a connected store the server packs, and progress hears nothing.
func (m *Model) Pack(ctx context.Context, progress func(bytes int64)) error {
	return m.model.Placements.Pack(ctx, progress)
}

// Unload unpins the model, waits for queued work that uses it, and returns its
// memory to the driver and the system. While it is leased, Unload changes
// nothing and returns an [ErrLeased]. After any other error the model is out of
// use, and calling Unload again, or closing the store, frees the rest.
// A model that was only copied from leaves the staging memory for the next.
func (m *Model) Unload(ctx context.Context) error { return m.model.Unload(ctx) }
