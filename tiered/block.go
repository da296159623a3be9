package tiered

import (
	"context"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// block joins what the layout, the policy and the tiers each know of one block.
type block struct {
	model   *Model
	source  layout.Reader
	memory  *vram.Block
	policy  *prefetch.Block
	key     ramcache.Key
	address atomic.Uintptr // as of its latest Bind

	// Guarded by Store.mu.
	load           *load // until its copy has ended
	filled         bool
	evicted        bool // ever
	leases, pins   int
	aheadFor       *group // fetched ahead for it, and not acquired since
	uploaded, read int64  // to be put down to its next lease
	inRAM
	packedForm
}

func (b *block) bind(ctx context.Context) (vram.Ptr, vram.Fences, error) {
	at, after, err := b.model.store.pool.Bind(ctx, b.memory)
	b.address.Store(uintptr(at))
	return at, after, err
}

// tiers carries out the policy's decisions. Like a fetcher, it is called with Store.mu held.
type tiers struct{ *Store }

func (t tiers) Evict(pb *prefetch.Block) {
	b := pb.Ref.(*block)
	t.pool.Free(b.memory)
	if b.filled {
		b.evicted = true
		b.model.counters.Resident.Add(-b.source.Len())
		if !b.model.unloaded {
			t.top.Evictions.Inc()
			t.top.BytesEvicted.Add(b.source.Len())
		}
		if b.aheadFor != nil && !b.model.unloaded {
			t.counters.PrefetchWastedBytes.Add(b.source.Len())
		}
	}
	if b.aheadFor != nil {
		b.aheadFor.prefetched = false
	}
	b.load, b.filled, b.aheadFor, b.uploaded, b.read = nil, false, nil, 0, 0
	if b.wantedSoon { // placed by an acquire that then failed; the policy no longer counts it as read ahead
		b.wantedSoon = false
		t.tidyRAM(b)
	}
}

func (t tiers) Rehome(pb *prefetch.Block) { t.tidyRAM(pb.Ref.(*block)) }

// fetcher carries out the policy's decisions for one consumer.
type fetcher struct{ *Consumer }

func (f fetcher) Place(pb *prefetch.Block) bool {
	if f.compact {
		return f.store.pool.TakePacked(pb.Ref.(*block).memory)
	}
	return f.store.pool.Take(pb.Ref.(*block).memory, f.stream)
}

func (f fetcher) Busy(pb *prefetch.Block) bool {
	return len(f.store.consumers) > 1 && f.store.pool.InUseByOthers(pb.Ref.(*block).memory, f.stream)
}

func (f fetcher) Fetch(pg *prefetch.Group, pb *prefetch.Block, ahead bool) {
	s, g, b := f.store, pg.Ref.(*group), pb.Ref.(*block)
	l := &load{block: b, consumer: f.Consumer, queued: make(chan struct{})}
	l.firstOfGroup = !g.prefetched && (ahead || g.fetchedIn != s.grants)
	if !ahead {
		g.fetchedIn = s.grants
	} else if b.aheadFor = g; !g.prefetched {
		g.prefetched = true
		s.counters.PrefetchRequests.Inc()
	}
	b.load, s.loads[l] = l, struct{}{}
	s.policy.Hold(pb)
	if l.first = !b.evicted; l.first {
		s.noteFirstLoad(1)
	}
	l.start(!ahead, b.cargo())
}

func (f fetcher) ReadAhead(pb *prefetch.Block) bool { return f.store.readAhead(pb.Ref.(*block)) }

func (f fetcher) Abandon(pb *prefetch.Block) {
	b := pb.Ref.(*block)
	if b.load != nil {
		b.load.abandon()
	}
	b.wantedSoon = false
	f.store.tidyRAM(b)
}
