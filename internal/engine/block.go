package engine

import (
	"context"

	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// block joins what the policy and the pool each know of one block.
type block struct {
	placement *Placement
	index     int // in placement.all
	memory    *vram.Block
	within    *vram.Block // the wide block that had its address first, if any
	policy    *prefetch.Block

	// Guarded by Engine.mu.
	load           *load // until its copy has ended
	filled         bool
	evicted        bool // ever
	leases, pins   int
	aheadFor       *group // fetched ahead for it, and not acquired since
	owner          *quota // that it counts against while it is resident
	uploaded, read int64  // to be put down to its next lease
}

// onHost returns the block as the host has it.
func (b *block) onHost() *host.Block { return &b.placement.tenancy.Blocks[b.index] }

func (b *block) bind(ctx context.Context) (vram.Ptr, vram.Fences, error) {
	if b.within != nil {
		if err := b.placement.engine.pool.Retire(ctx, b.within); err != nil {
			return 0, nil, err
		}
	}
	at, after, err := b.placement.engine.pool.Bind(ctx, b.memory)
	b.placement.Bound(b.index, at)
	return at, after, err
}

// tiers carries out the policy's decisions. Like a fetcher, it is called with Engine.mu held.
type tiers struct{ *Engine }

func (t tiers) Evict(pb *prefetch.Block) {
	b := pb.Ref.(*block)
	t.pool.Free(b.memory)
	if size, p := b.onHost().Len(), b.placement; p.reservation != nil {
		if p.reservation.yields {
			p.reservation.dismiss()
		}
	} else if b.filled {
		b.evicted = true
		p.counters.Resident.Add(-size)
		if !p.retired {
			t.top.Evictions.Inc()
			t.top.BytesEvicted.Add(size)
		}
		if b.aheadFor != nil && !p.retired {
			t.counters.PrefetchWastedBytes.Add(size)
		}
	}
	if b.aheadFor != nil {
		b.aheadFor.prefetched = false
	}
	b.load, b.filled, b.aheadFor, b.uploaded, b.read = nil, false, nil, 0, 0
	b.passTo(nil)
	b.onHost().Forgo() // if an acquire placed it and then failed, the policy no longer counts it as read ahead
}

func (tiers) Rehome(pb *prefetch.Block) { pb.Ref.(*block).onHost().Rehome(pb.Home()) }

// fetcher carries out the policy's decisions for one consumer.
type fetcher struct{ *Consumer }

func (f fetcher) Place(pb *prefetch.Block) (placed bool) {
	b := pb.Ref.(*block)
	if f.compact {
		placed = f.engine.pool.TakePacked(b.memory)
	} else {
		placed = f.engine.pool.Take(b.memory, f.stream)
	}
	if placed {
		b.passTo(f.quota)
	}
	return placed
}

func (f fetcher) Busy(pb *prefetch.Block) bool {
	return len(f.engine.consumers) > 1 && f.engine.pool.InUseByOthers(pb.Ref.(*block).memory, f.stream)
}

func (f fetcher) Fetch(pg *prefetch.Group, pb *prefetch.Block, ahead bool) {
	e, g, b := f.engine, pg.Ref.(*group), pb.Ref.(*block)
	l := &load{block: b, consumer: f.Consumer, queued: make(chan struct{})}
	l.firstOfGroup = !g.prefetched && (ahead || g.fetchedIn != e.grants)
	if !ahead {
		g.fetchedIn = e.grants
	} else if b.aheadFor = g; !g.prefetched {
		g.prefetched = true
		e.counters.PrefetchRequests.Inc()
	}
	b.load, e.loads[l] = l, struct{}{}
	e.policy.Hold(pb)
	if l.first = !b.evicted; l.first {
		e.port.NoteFirstLoad(1)
	}
	l.start(host.Order{Demand: !ahead})
}

func (fetcher) ReadAhead(pb *prefetch.Block) bool {
	b := pb.Ref.(*block)
	read, ok := b.onHost().ReadAhead()
	if read > 0 {
		b.read = read
	}
	return ok
}

func (fetcher) Abandon(pb *prefetch.Block) {
	b := pb.Ref.(*block)
	if b.load != nil {
		b.load.abandon()
	}
	b.onHost().Forgo()
}

// residents lets the host copy a placement's blocks to other devices.
type residents struct{ *Placement }

func (r residents) Resident(block int) bool {
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	return r.all[block].settled()
}

// Download needs no hold on the block: its next tenant is ordered after the copy, as after a lease's work.
func (r residents) Download(block int, dst []byte, off int64) *vram.Fence {
	e, b := r.engine, &r.all[block]
	e.mu.Lock()
	defer e.mu.Unlock()
	if !b.settled() {
		return nil
	}
	end, err := e.port.Download(dst, r.At(block)+vram.Ptr(off))
	if err != nil {
		return nil // the files serve
	}
	e.pool.Used(end, b.memory)
	return end
}

// settled reports whether the block's bytes are on the device, with no copy left to wait for.
func (b *block) settled() bool { return b.filled && b.load == nil && b.placement.usable() == nil }
