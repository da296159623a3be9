package replay

import (
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/prefetch"
)

// live makes the calls on [prefetch.Policy] that a store makes.
type live struct {
	top     *tier
	policy  *prefetch.Policy
	models  []*prefetch.Model
	groups  []*prefetch.Group
	blocks  []*prefetch.Block
	cursors []*prefetch.Cursor
	listed  []*prefetch.Group // scratch
}

func newLive(top *tier) policy {
	return &live{
		top:     top,
		policy:  prefetch.New(prefetch.Budget{Top: top.budget}, mover{top}),
		models:  make([]*prefetch.Model, len(top.trace.models)),
		cursors: make([]*prefetch.Cursor, top.trace.consumers),
	}
}

func (l *live) apply(e event) bool {
	indexes, groups := l.top.trace.groupsOf(e), l.listed[:0]
	for _, g := range indexes {
		groups = append(groups, l.groups[g])
	}
	l.listed = groups

	switch e.kind {
	case trace.Declare:
		l.declare(e.subject)
	case trace.Acquire:
		l.top.countHits(indexes)
		if !l.cursor(e.subject).Acquire(groups) {
			return false
		}
		l.cursor(e.subject).Advance()
	case trace.Release:
		l.cursor(e.subject).Release(groups)
		l.cursor(e.subject).Advance()
	case trace.Hint:
		l.cursor(e.subject).Hint(groups)
		l.cursor(e.subject).Advance()
	case trace.EndConsumer:
		l.cursor(e.subject).Close()
		l.cursors[e.subject] = nil
	case trace.Pin:
		return l.whileLoaded(groups, func() {
			for _, g := range indexes {
				l.policy.Pin(l.blocks[g])
			}
		})
	case trace.Unpin:
		for _, g := range indexes {
			l.policy.Unpin(l.blocks[g])
		}
	case trace.Wake:
		return l.whileLoaded(groups, func() {})
	case trace.Priority:
		l.model(e.subject).SetPriority(int(e.amount))
	case trace.Sleep:
		l.model(e.subject).Sleep()
	case trace.Unload:
		l.model(e.subject).Remove()
	}
	return true
}

func (l *live) declare(index int32) {
	g := l.top.trace.groups[index]
	m := l.model(g.model)
	b := m.AddBlock(g.bytes)
	b.Ref = index
	l.blocks, l.groups = append(l.blocks, b), append(l.groups, m.AddGroup([]*prefetch.Block{b}, g.expert))
}

// whileLoaded holds the groups outside any consumer's order.
func (l *live) whileLoaded(groups []*prefetch.Group, do func()) bool {
	c := l.policy.NewCursor(mover{l.top})
	defer c.Close()
	if !c.Hold(groups) {
		return false
	}
	do()
	c.Release(groups)
	return true
}

func (l *live) model(i int32) *prefetch.Model {
	if l.models[i] == nil {
		l.models[i] = l.policy.AddModel()
	}
	return l.models[i]
}

func (l *live) cursor(i int32) *prefetch.Cursor {
	if l.cursors[i] == nil {
		l.cursors[i] = l.policy.NewCursor(mover{l.top})
	}
	return l.cursors[i]
}

// mover carries out the policy's decisions at once, so nothing is ever busy, and
// an abandoned fetch has been paid for in full. There is no RAM tier to read into.
type mover struct{ top *tier }

func (m mover) Place(b *prefetch.Block) bool { return m.top.reserve(b.Ref.(int32)) }
func (m mover) Evict(b *prefetch.Block)      { m.top.evict(b.Ref.(int32)) }

func (m mover) Fetch(_ *prefetch.Group, b *prefetch.Block, ahead bool) {
	m.top.upload(b.Ref.(int32), ahead)
}

func (mover) Busy(*prefetch.Block) bool      { return false }
func (mover) ReadAhead(*prefetch.Block) bool { return false }
func (mover) Abandon(*prefetch.Block)        {}
func (mover) Rehome(*prefetch.Block)         {}
