package host

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/ramcache"
)

// model is a manifest's files, for as long as any engine has it.
type model struct {
	host     *Host
	manifest *catalog.Manifest
	packs    *pack.Set // nil unless packing
	sources  []source
	ctx      context.Context
	cancel   context.CancelCauseFunc
	work     sync.WaitGroup // whatever reads its files in the background

	// Guarded by Host.mu.
	name    string
	tenants int
	packer  *packer // while it packs in the background, and after that has failed
}

// Tenancy is one engine's use of one model.
type Tenancy struct {
	Blocks []Block

	model  *model
	port   *Port
	device Residents

	// Guarded by Host.mu.
	fetched bool // any block, ever, to RAM or to the device
	closed  bool
}

// Admit begins an engine's use of a model. Two calls for one manifest must not overlap.
func (p *Port) Admit(ctx context.Context, manifest *catalog.Manifest, device Residents) *Tenancy {
	h := p.host
	m := h.find(manifest)
	if m == nil {
		m = h.open(ctx, manifest)
	}
	t := &Tenancy{Blocks: make([]Block, len(m.sources)), model: m, port: p, device: device}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.models[manifest] = m
	m.tenants++
	for i := range t.Blocks {
		src := &m.sources[i]
		e := h.entries[src.content]
		if e == nil {
			h.lastKey++
			e = &entry{key: h.lastKey}
			h.entries[src.content] = e
		}
		t.Blocks[i] = Block{tenancy: t, index: i, source: src, entry: e}
		e.blocks = append(e.blocks, &t.Blocks[i])
	}
	return t
}

func (h *Host) find(manifest *catalog.Manifest) *model {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.models[manifest]
}

func (h *Host) open(ctx context.Context, manifest *catalog.Manifest) *model {
	m := &model{host: h, manifest: manifest}
	m.ctx, m.cancel = context.WithCancelCause(h.ctx)
	for _, cut := range manifest.Cuts() {
		for _, b := range cut.Blocks {
			m.sources = append(m.sources, source{model: m, content: manifest.Content(b.Extents), files: manifest.Reader(b.Extents), full: cut.BlockSize})
		}
	}
	m.openPacks(ctx)
	return m
}

// Start is for when the model has its name.
func (t *Tenancy) Start(name string) {
	h := t.port.host
	t.port.NoteFirstLoad(0)
	h.mu.Lock()
	defer h.mu.Unlock()
	t.model.name = name
	t.model.packInBackground()
}

// Close is for a tenancy with no fetch under way. After the last, nothing reads the model's files. It can be called again.
func (t *Tenancy) Close() error {
	h, m := t.port.host, t.model
	h.mu.Lock()
	if t.closed {
		h.mu.Unlock()
		return nil
	}
	t.closed = true
	m.tenants--
	last := m.tenants == 0
	if last {
		delete(h.models, m.manifest)
		m.cancel(errs.Unloaded(m.name))
	}
	h.mu.Unlock()
	if last {
		m.work.Wait()
	}

	h.mu.Lock()
	for i := range t.Blocks {
		b, e := &t.Blocks[i], t.Blocks[i].entry
		if e.blocks = slices.DeleteFunc(e.blocks, func(other *Block) bool { return other == b }); len(e.blocks) == 0 {
			delete(h.entries, b.source.content)
		}
		h.tidy(e)
		b.uncache()
	}
	h.mu.Unlock()
	if last && m.packs != nil {
		return m.packs.Close()
	}
	return nil
}

// Trim is [Port.Trim] after Close. A model that was only copied from leaves the staging ring pinned for the next.
func (t *Tenancy) Trim() {
	h := t.port.host
	h.mu.Lock()
	fetched := t.fetched
	if h.mu.Unlock(); fetched {
		t.port.Trim()
	}
}

// Uncache takes the model out of RAM, but for what others have put there too.
func (t *Tenancy) Uncache() {
	h := t.port.host
	h.mu.Lock()
	for i := range t.Blocks {
		t.Blocks[i].uncache()
	}
	h.mu.Unlock()
	t.port.Trim()
}

// Park gets as many of the blocks into RAM as the cache has room for. It reads the files, since
// weights never change and the link is better left to others.
func (t *Tenancy) Park(ctx context.Context, blocks []int) error {
	again := false
	for _, r := range t.startParking(blocks) {
		switch err := r.wait(ctx); {
		case LostPacking(err):
			again = true // those blocks are raw now
		case err != nil && !errors.Is(err, ErrAbandoned):
			return err
		}
	}
	if again {
		return t.Park(ctx, blocks)
	}
	return context.Cause(t.model.ctx)
}

func (t *Tenancy) startParking(blocks []int) (reads []*read) {
	h := t.port.host
	h.mu.Lock()
	defer h.mu.Unlock()
	room := h.shares.cache
	for _, i := range blocks {
		b, e := &t.Blocks[i], t.Blocks[i].entry
		c := b.source.cargo()
		if room -= ramcache.Cost(c.room); room < 0 || !h.caches || t.closed {
			break
		}
		b.cached, t.fetched = true, true
		h.discardStale(e, c, false)
		if e.ram == nil && !h.ram.Has(e.key) && h.mayHold(c, pipeline.ChunkFor(h.budget.Budget())) {
			b.fill(c, h.ram.Take, t.port.NewTurn(false))
		}
		if e.reading != nil {
			reads = append(reads, e.reading)
		}
	}
	return reads
}
