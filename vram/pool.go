package vram

import (
	"container/list"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/stats"
)

// Alignment is that of every block's address.
const Alignment = 256

// Block is memory that may or may not be there at a given time. It goes
// through Take, Bind and Free, any number of times, and at last Retire.
type Block struct {
	home Ptr
	kind kind

	// Guarded by Pool.mu. mapped is written under Pool.mapping too.
	slot   *slot
	mapped *slab  // what home leads to, which may by now hold another block
	uses   Fences // work that goes through the block's address
}

// kind is the shape of a slab. Only slots of one kind can replace each other.
type kind struct {
	slab, slot int64
	floating   bool
}

func (k kind) slots() int64 { return k.slab / k.slot }
func (k kind) share() int64 { return k.slab / k.slots() }

// Fixed returns a block that always lies at home, an address reserved by the
// caller. Both home and size are multiples of the device's granule.
func Fixed(home Ptr, size int64) *Block {
	return &Block{home: home, kind: kind{slab: size, slot: size}}
}

// Floating returns a block of any size that gets its address from Bind. It
// shares the smallest slab that wastes at most a 32nd.
func Floating(size, granule int64) *Block {
	k := kind{slot: roundUp(size, Alignment), floating: true}
	for n := int64(1); k.slab == 0 || k.slab%k.slot > k.slab/32; n++ {
		k.slab = roundUp(n*k.slot, granule)
	}
	return &Block{kind: k}
}

// Cost returns the block's share of its slab.
func (b *Block) Cost() int64 { return b.kind.share() }

// Footprint returns the least budget that holds all the blocks at once.
func Footprint(blocks []*Block) int64 { return footprint(map[kind]int64{}, blocks) }

// FootprintBeside is Footprint beside other blocks, which are taken and stay in the slabs they are in.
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

// footprint adds the blocks to a count of the slots needed, and returns the slabs for those.
func footprint(needed map[kind]int64, blocks []*Block) (bytes int64) {
	for _, b := range blocks {
		needed[b.kind]++
	}
	for k, n := range needed {
		bytes += roundUp(max(n, 0), k.slots()) / k.slots() * k.slab
	}
	return bytes
}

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

// Shed takes empty slabs off the books until at most keep bytes are on them, or none is empty.
func (p *Pool) Shed(keep int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shed(keep)
}

// shed takes those first that no other process has to unmap.
func (p *Pool) shed(keep int64) {
	for _, lent := range []bool{false, true} {
		for s := range p.empty {
			if p.mem.Used() <= keep {
				return
			}
			if (s.lent > 0) == lent {
				p.doom(s)
			}
		}
	}
}

// doom takes an empty slab off the books.
func (p *Pool) doom(s *slab) {
	for i := range s.slots {
		p.vacant[s.kind].Remove(s.slots[i].vacant)
		s.slots[i].vacant = nil
	}
	delete(p.empty, s)
	_ = p.mem.Credit(s.kind.slab) // cannot go under zero: grow charged it
	p.mem.Reserved.Add(-s.kind.slab)
	if s.made { // nobody is making it: that takes a tenant
		p.doomed[s] = false
	}
	if s.lent > 0 {
		p.recall(s.id)
	}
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
