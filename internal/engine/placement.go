package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Placement is one model on the engine's device.
type Placement struct {
	*backend.Addresses
	engine   *Engine
	manifest *catalog.Manifest
	tenancy  *host.Tenancy
	all      []block // of every cut of the manifest
	groups   []group
	bytes    int64 // that its blocks take

	// Set by Start, or for the inside of a reservation.
	reservation *Reservation
	name        string
	counters    *stats.Model

	ctx    context.Context // ends when Free begins
	cancel context.CancelCauseFunc
	work   sync.WaitGroup // whatever fills its memory

	// Guarded by Engine.mu.
	policy   *prefetch.Model // from Start until Free
	priority int
	retired  bool
	cut      *layout.Layout // the one in use
	blocks   []block        // of that
	cramped  bool           // it is to leave the wide blocks
}

type group struct {
	index  int
	policy *prefetch.Group

	// These change only under Engine.mu, and while the model has no lease.
	blocks    []*block
	memory    []*vram.Block
	footprint int64

	// Guarded by Engine.mu.
	pinners    []*quota // each pays for the pin; nil stands for all who have no quota
	prefetched bool     // fetched ahead, and not acquired since
	fetchedIn  uint64   // the grant that last fetched it on demand
}

func (g *group) setBlocks(of []block, indices []int) {
	g.blocks, g.memory = make([]*block, len(indices)), make([]*vram.Block, len(indices))
	for i, b := range indices {
		g.blocks[i], g.memory[i] = &of[b], of[b].memory
	}
	g.footprint = vram.Footprint(g.memory)
}

// Place implements [backend.Backend].
func (e *Engine) Place(ctx context.Context, m *catalog.Manifest, _ backend.Request) (backend.Placement, string, error) {
	addresses, err := backend.Reserve(e.dev, m)
	if err != nil {
		return nil, "", err
	}
	p := &Placement{Addresses: addresses, engine: e, manifest: m, all: make([]block, len(addresses.Blocks)), groups: make([]group, len(m.Groups))}
	p.ctx, p.cancel = context.WithCancelCause(e.ctx)
	for i, memory := range addresses.Blocks {
		p.all[i] = block{placement: p, index: i, memory: memory}
	}
	for i, b := range m.Blocks {
		if p.bytes += addresses.Blocks[i].Cost(); m.Wide != nil {
			p.all[i].within = addresses.Blocks[len(m.Blocks)+int(b.Offset/m.Wide.BlockSize)]
		}
	}
	for i := range p.groups {
		p.groups[i].index = i
	}
	p.useBlocks(cmp.Or(m.Wide, m.Layout))
	p.tenancy = e.port.Admit(ctx, m, residents{p})
	e.mu.Lock()
	defer e.mu.Unlock()
	e.placements = append(e.placements, p)
	return p, m.Name, nil
}

// Start implements [backend.Placement].
func (p *Placement) Start(name string, priority int) {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	p.name, p.counters = name, e.counters.Model(name)
	p.declare(priority)
	e.trace.loaded(p)
	p.tenancy.Start(name)
}

// declare is called with Engine.mu held.
func (p *Placement) declare(priority int) {
	model, blocks, groups := declare.To(p.engine.policy, p.cut)
	for i := range p.blocks {
		p.blocks[i].policy, blocks[i].Ref = blocks[i], &p.blocks[i]
	}
	for i := range p.groups {
		p.groups[i].policy, groups[i].Ref = groups[i], &p.groups[i]
	}
	p.policy, p.priority = model, priority
	model.SetPriority(priority)
}

// inUse is called with Engine.mu held, as is usable.
func (p *Placement) inUse() bool { return p.policy != nil && !p.retired && p.reservation == nil }

func (p *Placement) usable() error {
	if err := p.engine.usable(); err != nil {
		return err
	}
	if p.retired {
		return errs.Unloaded(p.name)
	}
	return nil
}

// orAll returns the groups that a caller means.
func (p *Placement) orAll(groups []int) []int {
	if len(groups) == 0 {
		return p.manifest.All()
	}
	return groups
}

// appendGroups appends the groups as the policy knows them.
func (p *Placement) appendGroups(dst []*prefetch.Group, groups []int) []*prefetch.Group {
	for _, g := range groups {
		dst = append(dst, p.groups[g].policy)
	}
	return dst
}

// SetPriority implements [backend.Placement].
func (p *Placement) SetPriority(priority int) error {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := p.usable(); err != nil {
		return err
	}
	p.priority = priority
	p.policy.SetPriority(priority)
	e.trace.note(func(w *trace.Writer) { w.Priority(p.name, priority) })
	return nil
}

// Pack implements [backend.Placement].
func (p *Placement) Pack(ctx context.Context, progress func(bytes int64)) error {
	ctx, done, err := p.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	return p.tenancy.Pack(ctx, progress)
}

// Retire implements [backend.Placement].
func (p *Placement) Retire(others func() error) error {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := p.leasedError(); err != nil {
		return err
	}
	if err := others(); err != nil || p.retired {
		return err
	}
	e.trace.note(func(w *trace.Writer) { w.Unload(p.name) })
	p.retired = true
	e.serve()
	return nil
}

func (p *Placement) leasedError() error {
	return errs.Leased("the model "+errs.Quote(p.name), p.engine.describe(func(l *Lease) bool {
		return l.placement == p || l.placement.reservation != nil && l.placement.reservation.owner == p
	}))
}

// Free implements [backend.Placement].
func (p *Placement) Free(ctx context.Context) error {
	e := p.engine
	p.cancel(errs.Unloaded(p.name))
	p.forget()
	if err := e.closeTenants(func(r *Reservation) bool { return r.owner == p }); err != nil {
		return err
	}
	if err := p.tenancy.Close(); err != nil {
		return err
	}
	for _, b := range p.Blocks {
		if err := e.pool.Retire(ctx, b); err != nil {
			return err
		}
	}
	if err := p.Unreserve(); err != nil {
		return err
	}
	if err := e.trim(ctx); err != nil {
		return err
	}
	p.tenancy.Trim()

	e.mu.Lock()
	defer e.mu.Unlock()
	if i := slices.Index(e.placements, p); i >= 0 {
		if e.placements = slices.Delete(e.placements, i, i+1); p.counters != nil && p.reservation == nil {
			e.counters.DropModel(p.name)
		}
	}
	return nil
}

// forget takes the model out of the top tier and the policy.
func (p *Placement) forget() {
	e := p.engine
	e.mu.Lock()
	if p.policy == nil {
		e.mu.Unlock()
		return
	}
	for i := range p.groups {
		e.unpinGroup(&p.groups[i])
	}
	p.policy.Sleep() // so that no new work starts
	e.mu.Unlock()

	p.work.Wait()

	e.mu.Lock()
	defer e.mu.Unlock()
	p.policy.Remove()
	p.policy = nil
	e.fileClaims()
	e.serve()
}

// trim returns the empty slabs to the driver. Those that a stopped client still maps go when it lets go.
func (e *Engine) trim(ctx context.Context) error {
	e.pool.Shed(0)
	if err := e.pool.Reap(ctx); !errors.Is(err, vram.ErrStillLent) {
		return err
	}
	return nil
}
