package vram

import (
	"container/list"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/stats"
)

// slab is one piece of physical memory.
type slab struct {
	id    uint64
	lent  int // to how many processes
	kind  kind
	slots []slot
	taken int

	making  sync.Mutex // guards handle and window, and is held while room is made for them
	handle  Handle
	made    bool
	window  window              // of a floating slab
	aliases map[*Block]struct{} // fixed blocks that lead here; guarded by Pool.mapping
}

type slot struct {
	slab   *slab
	offset int64
	uses   Fences        // work of earlier tenants
	vacant *list.Element // its place in Pool.vacant
}

// Pool keeps blocks within the budget of a ledger.
//
// Take and Free only decide, so they are quick and can be called under a lock.
// Bind then makes the driver calls. In between, the ledger may already count a
// slab that displaces one not yet destroyed: Bind destroys before it creates,
// so that the driver never holds more than the budget.
type Pool struct {
	dev      Device
	mem      *stats.Memory
	counters *stats.Counters

	recall func(slab uint64)

	// mapping serialises changes to the address space. Nobody waits for a fence under it.
	mapping sync.Mutex

	mu        sync.Mutex
	vacant    map[kind]*list.List // of *slot, longest vacant first
	empty     map[*slab]struct{}
	doomed    map[*slab]bool // out of the ledger but not yet destroyed; true while someone is at it
	lent      map[uint64]*slab
	lastSlab  uint64
	committed int64         // bytes that the driver has given us
	shrunk    chan struct{} // closed and replaced when someone is done with a doomed slab
}

// NewPool returns an empty pool that charges mem.
func NewPool(dev Device, mem *stats.Memory, c *stats.Counters) *Pool {
	return &Pool{
		dev: dev, mem: mem, counters: c,
		vacant: map[kind]*list.List{},
		empty:  map[*slab]struct{}{},
		doomed: map[*slab]bool{},
		lent:   map[uint64]*slab{},
		shrunk: make(chan struct{}),
	}
}

// FootprintBeside is [Footprint] beside other blocks, which are taken and stay in the slabs they are in.
func (p *Pool) FootprintBeside(staying, blocks []*Block) (bytes int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	slabs, needed := map[*slab]bool{}, map[kind]int64{}
	for _, b := range staying {
		if needed[b.kind]++; !slabs[b.slot.slab] {
			slabs[b.slot.slab] = true
			needed[b.kind] -= b.kind.slots()
			bytes += b.kind.slab
		}
	}
	return bytes + footprint(needed, blocks)
}

// SetAside takes n bytes of the budget for the caller's own use, or gives them back if n is negative.
func (p *Pool) SetAside(n int64) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if n > 0 {
		err = p.mem.Charge(n)
	} else {
		err = p.mem.Credit(-n)
	}
	if err == nil {
		p.committed += n
		p.mem.Reserved.Add(n)
	}
	return err
}

// Take sets room aside for b, or reports that something must be freed first.
// It prefers memory that no stream but user, which may be nil, still touches.
func (p *Pool) Take(b *Block, user *Stream) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.bestVacant(b, user)
	if s != nil && p.mem.Free() >= b.kind.slab && !s.uses.clearFor(user) {
		s = nil
	}
	return p.occupy(b, s)
}

// TakePacked is Take for when room matters more than waiting: it fills the slabs
// in use before it starts another, as [Footprint] assumes.
func (p *Pool) TakePacked(b *Block) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	var s *slot
	if slots := p.vacant[b.kind]; slots != nil {
		for e := slots.Front(); e != nil && (s == nil || s.slab.taken == 0); e = e.Next() {
			s = e.Value.(*slot)
		}
	}
	return p.occupy(b, s)
}

// occupy puts b in a vacant slot or, if s is nil, in a new slab.
func (p *Pool) occupy(b *Block, s *slot) bool {
	if s != nil {
		p.counters.PoolHits.Inc()
	} else if s = p.grow(b.kind); s != nil {
		p.counters.PoolMisses.Inc()
	} else {
		return false
	}
	p.vacant[b.kind].Remove(s.vacant)
	s.vacant, b.slot = nil, s
	s.slab.taken++
	delete(p.empty, s.slab)
	p.mem.Reserved.Add(-b.Cost())
	p.counters.ResidentBytesRequested.Add(b.kind.slot)
	return true
}

// vacantLookahead bounds the search for a slot that nobody else is using.
const vacantLookahead = 8

func (p *Pool) bestVacant(b *Block, user *Stream) *slot {
	if m := b.mapped; m != nil && m.slots[0].vacant != nil && m.slots[0].uses.clearFor(user) {
		return &m.slots[0] // saves remapping
	}
	slots := p.vacant[b.kind]
	if slots == nil || slots.Len() == 0 {
		return nil
	}
	for e, n := slots.Front(), 0; e != nil && n < vacantLookahead; e, n = e.Next(), n+1 {
		if s := e.Value.(*slot); s.uses.clearFor(user) {
			return s
		}
	}
	return slots.Front().Value.(*slot)
}

// grow adds a slab, in place of empty ones if need be, and returns its first slot.
func (p *Pool) grow(k kind) *slot {
	p.shed(p.mem.Budget() - k.slab)
	if p.mem.Free() < k.slab || p.mem.Charge(k.slab) != nil {
		return nil
	}
	p.mem.Reserved.Add(k.slab)
	if p.vacant[k] == nil {
		p.vacant[k] = list.New()
	}
	p.lastSlab++
	s := &slab{id: p.lastSlab, kind: k, slots: make([]slot, k.slots())}
	for i := range s.slots {
		s.slots[i] = slot{slab: s, offset: int64(i) * k.slot, vacant: p.vacant[k].PushBack(&s.slots[i])}
	}
	return &s.slots[0]
}

// Used notes that work before f touches the blocks.
func (p *Pool) Used(f *Fence, blocks ...*Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range blocks {
		b.uses = b.uses.With(f)
	}
}

// InUseByOthers reports whether a stream other than user may still touch b.
func (p *Pool) InUseByOthers(b *Block, user *Stream) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(b.uses, func(f *Fence) bool { return !f.stream.owned && !Fences{f}.clearFor(user) })
}

// Free gives b's room back. Its next tenant is ordered after the work noted by Used.
func (p *Pool) Free(b *Block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := b.slot
	for _, f := range b.uses {
		s.uses = s.uses.With(f)
	}
	if b.slot = nil; b.kind.floating {
		b.uses = nil
	}
	s.vacant = p.vacant[b.kind].PushBack(s)
	p.mem.Reserved.Add(b.Cost())
	if s.slab.taken--; s.slab.taken == 0 {
		p.empty[s.slab] = struct{}{}
		if p.mem.Free() < 0 {
			p.doom(s.slab)
		}
	}
}
