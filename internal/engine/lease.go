package engine

import (
	"fmt"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Lease holds groups in place for a consumer.
type Lease struct {
	consumer  *Consumer
	placement *Placement
	groups    []*prefetch.Group
	fewGroups [2]*prefetch.Group // spares most leases an allocation

	// Set by the grant.
	id             uint64
	index          int // in consumer.leases; guarded by Engine.mu
	arrivals       []arrival
	uploaded, read int64
}

func (c *Consumer) newLease(p *Placement, groups []int) *Lease {
	l := c.blanks.take()
	l.consumer, l.placement, l.groups = c, p, p.appendGroups(l.fewGroups[:0], groups)
	return l
}

// blankLeases allocates a few at a time, and reuses none. In a pool, an idle batch does not keep its models alive.
type blankLeases struct{ batches sync.Pool }

func (b *blankLeases) take() *Lease {
	batch, _ := b.batches.Get().(*leaseBatch)
	if batch == nil {
		batch = new(leaseBatch)
	}
	l := &batch.leases[batch.taken]
	if batch.taken++; batch.taken < len(batch.leases) {
		b.batches.Put(batch)
	}
	return l
}

type leaseBatch struct {
	leases [8]Lease
	taken  int
}

// each yields the lease's groups.
func (l *Lease) each(yield func(*group) bool) {
	for _, g := range l.groups {
		if !yield(g.Ref.(*group)) {
			return
		}
	}
}

func (l *Lease) indices() (groups []int) {
	for g := range l.each {
		groups = append(groups, g.index)
	}
	return groups
}

func (l *Lease) names() []string { return l.placement.manifest.Names(l.indices()) }

func (l *Lease) String() string { return l.placement.manifest.Describe(l.placement.name, l.indices()) }

// Base implements [backend.Lease].
func (l *Lease) Base(group int) vram.Ptr { return l.placement.Base(group) }

// Moved implements [backend.Lease].
func (l *Lease) Moved() (uploaded, read int64) { return l.uploaded, l.read }

// Release implements [backend.Lease].
func (l *Lease) Release() error {
	e := l.consumer.engine
	end, err := backend.MarkEnd(l.consumer.stream)
	if err != nil {
		return fmt.Errorf("releasing %s: %w", l, err)
	}
	if end != nil {
		for g := range l.each {
			e.pool.Used(end, g.memory...)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.revoke(l)
	l.consumer.advance()
	return nil
}

// list and unlist keep the consumer's leases. Like the rest of this file, they are called with Engine.mu held.
func (l *Lease) list() {
	c := l.consumer
	l.index, c.leases = len(c.leases), append(c.leases, l)
}

func (l *Lease) unlist() {
	c := l.consumer
	last := len(c.leases) - 1
	c.leases[l.index], c.leases[last].index = c.leases[last], l.index
	c.leases[last], c.leases = nil, c.leases[:last]
	if last == 0 && c.emptied != nil {
		close(c.emptied)
		c.emptied = nil
	}
}

// leases returns all that are out.
func (e *Engine) leases() (all []*Lease) {
	for _, c := range e.consumers {
		all = append(all, c.leases...)
	}
	return all
}

// describe names the leases that are out and match.
func (e *Engine) describe(matches func(*Lease) bool) []string {
	return describe(slices.DeleteFunc(e.leases(), func(l *Lease) bool { return !matches(l) }))
}

func describe(leases []*Lease) (names []string) {
	for _, l := range leases {
		names = append(names, fmt.Sprintf("%s (%s)", l, l.consumer.name))
	}
	return names
}
