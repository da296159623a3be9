package engine

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/prefetch"
)

// quota bounds what one account leases and pins. It has a line of its own, which an acquire
// passes before the device's, so that a client at its quota holds up no other.
// It is guarded by Engine.mu. A nil quota has no bound.
type quota struct {
	engine *Engine
	limit  int64
	line   line[*Lease]

	blocks   map[*block]holds
	held     int64             // by those blocks
	resident int64             // in the blocks that it fetched or used last, held or not
	charged  map[*Consumer]int // groups that have passed the line and are not released
	waiting  map[*Consumer]int // in the line
}

type holds struct{ leases, pins int }

func newQuota(e *Engine, limit int64) *quota {
	q := &quota{engine: e, limit: limit, blocks: map[*block]holds{}, charged: map[*Consumer]int{}, waiting: map[*Consumer]int{}}
	q.line.room = q
	return q
}

// charge adds a lease, or with -1 takes it off.
func (q *quota) charge(l *Lease, n int) {
	if q == nil {
		return
	}
	for g := range l.each {
		q.add(g, holds{leases: n})
	}
	count(q.charged, l.consumer, n*len(l.groups))
}

func count(counts map[*Consumer]int, c *Consumer, n int) {
	if counts[c] += n; counts[c] == 0 {
		delete(counts, c)
	}
}

func (q *quota) add(g *group, more holds) {
	for _, b := range g.blocks {
		h, had := q.blocks[b]
		if h = (holds{h.leases + more.leases, h.pins + more.pins}); h == (holds{}) {
			delete(q.blocks, b)
			q.held -= b.policy.Bytes()
		} else if q.blocks[b] = h; !had {
			q.held += b.policy.Bytes()
		}
	}
}

// beyond returns the bytes of a lease's blocks that are not counted already.
func (q *quota) beyond(l *Lease, counted func(holds) bool) (bytes int64) {
	seen := map[*block]bool{}
	for g := range l.each {
		for _, b := range g.blocks {
			if !seen[b] && !counted(q.blocks[b]) {
				seen[b], bytes = true, bytes+b.policy.Bytes()
			}
		}
	}
	return bytes
}

func (q *quota) fits(l *Lease) bool {
	return q.held+q.beyond(l, func(h holds) bool { return h != holds{} }) <= q.limit
}

func (q *quota) pinned() (bytes int64) {
	for b, h := range q.blocks {
		if h.pins > 0 {
			bytes += b.policy.Bytes()
		}
	}
	return bytes
}

// besidePins returns the least quota that has room for the lease.
func (q *quota) besidePins(l *Lease) int64 {
	return q.pinned() + q.beyond(l, func(h holds) bool { return h.pins > 0 })
}

func (q *quota) Never(l *Lease) error {
	if err := l.consumer.usable(l.placement); err != nil {
		return err
	}
	needed := q.besidePins(l)
	if needed <= q.limit {
		return nil
	}
	remedy := "ask for less at a time"
	if q.pinned() > 0 {
		remedy = "unpin other groups"
	}
	return &errs.TooLargeError{Tier: strings.ToUpper(q.engine.topTier.String()), Budget: q.limit, Needed: needed, Message: fmt.Sprintf(
		"%s can never fit this client's quota of %s: it needs %s (%d bytes); raise the server's --client-vram, or %s",
		l, size.Format(q.limit), size.FormatUp(needed), needed, remedy)}
}

func (*quota) Holds(l *Lease) bool { return len(l.consumer.leases) > 0 }
func (*quota) Aside(*Lease) bool   { return false }
func (q *quota) Left(l *Lease)     { count(q.waiting, l.consumer, -1) }

func (q *quota) Grant(l *Lease, _ bool) bool {
	fits := q.fits(l)
	if fits {
		q.charge(l, 1)
	}
	return fits
}

// Coming takes a consumer that waits for the device as stuck too, since it may wait for the leases of one in this line.
func (q *quota) Coming([]*Lease) bool {
	for c := range q.charged {
		if c.waiting == 0 && q.waiting[c] == 0 {
			return true
		}
	}
	return !slices.ContainsFunc(q.line.waiters, func(w *waiter[*Lease]) bool { return q.Holds(w.request) })
}

func (q *quota) Busy(l *Lease) error {
	own := q.engine.describe(func(other *Lease) bool { return other.consumer.quota == q })
	return fmt.Errorf("%w: %s does not fit this client's quota of %s beside %s; release a lease and try again, or raise the server's --client-vram",
		errs.ErrBusy, l, size.Format(q.limit), errs.Summarize(own))
}

// passTo makes a resident block count against a quota, or against none.
func (b *block) passTo(q *quota) {
	if b.owner == q {
		return
	}
	if b.owner != nil {
		b.owner.resident -= b.policy.Bytes()
	}
	if b.owner = q; q != nil {
		q.resident += b.policy.Bytes()
	}
}

// boundedFetcher has the policy make room from a quota's own blocks first.
type boundedFetcher struct{ fetcher }

func (f boundedFetcher) Exceeds(b *prefetch.Block) bool {
	return f.quota.resident+b.Bytes() > f.quota.limit
}
func (f boundedFetcher) Owns(b *prefetch.Block) bool { return b.Ref.(*block).owner == f.quota }
