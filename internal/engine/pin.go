package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/trace"
)

// Pin implements [backend.Placement].
func (p *Placement) Pin(ctx context.Context, groups []int) (undo func(), err error) {
	return p.pin(ctx, nil, groups)
}

func (p *Placement) pin(ctx context.Context, q *quota, groups []int) (undo func(), err error) {
	e := p.engine
	e.mu.Lock()
	p.cramped = true // scattered pins would waste a wide block each
	e.mu.Unlock()
	var added []int
	err = p.whileLoaded(ctx, q, p.orAll(groups), func(l *Lease) error {
		for g := range l.each {
			if !slices.Contains(g.pinners, q) {
				added = append(added, g.index)
				e.pinGroup(g, q)
			}
		}
		err := e.tooLargeError(l) // the budget may have shrunk while they loaded
		if err == nil && q != nil {
			err = q.Never(l)
		}
		if err != nil {
			for _, g := range added {
				e.withdrawPin(&p.groups[g], q)
			}
			return err
		}
		e.trace.note(func(w *trace.Writer) { w.Pin(p.name, l.names()) })
		return nil
	})
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		p.withdrawPins(q, added)
		e.serve()
	}, err
}

// Unpin implements [backend.Placement].
func (p *Placement) Unpin(groups []int) error {
	groups = p.orAll(groups)
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	if err := p.usable(); err != nil {
		return err
	}
	for _, g := range groups {
		p.engine.unpinGroup(&p.groups[g])
	}
	p.traceUnpin(groups)
	p.engine.serve()
	return nil
}

// withdrawPins ends one payer's pins. A group that another has pinned too stays pinned.
func (p *Placement) withdrawPins(payer *quota, groups []int) {
	var freed []int
	for _, g := range groups {
		if p.engine.withdrawPin(&p.groups[g], payer) {
			freed = append(freed, g)
		}
	}
	p.traceUnpin(freed)
}

func (p *Placement) traceUnpin(groups []int) {
	if len(groups) > 0 && p.inUse() {
		p.engine.trace.note(func(w *trace.Writer) { w.Unpin(p.name, p.manifest.Names(groups)) })
	}
}

// whileLoaded brings the groups to the top tier, and calls do with Engine.mu held before it lets go of them.
func (p *Placement) whileLoaded(ctx context.Context, q *quota, groups []int, do func(*Lease) error) error {
	e := p.engine
	if err := e.enter(); err != nil {
		return err
	}
	defer e.calls.Done()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	c := e.enlist(&Consumer{quota: q})
	l := c.newLease(p, groups)
	err := l.acquire(ctx)
	if err == nil {
		e.mu.Lock()
		err = do(l)
		e.revoke(l)
		e.mu.Unlock()
	}
	if closeErr := c.Close(); closeErr != nil {
		return errors.Join(err, fmt.Errorf("after loading: %w", closeErr))
	}
	return err
}

func (g *group) pinned() bool { return len(g.pinners) > 0 }

func (e *Engine) pinGroup(g *group, payer *quota) {
	if payer != nil {
		payer.add(g, holds{pins: 1})
	}
	if g.pinners = append(g.pinners, payer); len(g.pinners) > 1 {
		return
	}
	e.pinChanges++
	for _, b := range g.blocks {
		if b.pins++; b.pins == 1 {
			e.pinned[b] = struct{}{}
			e.policy.Pin(b.policy)
			e.top.Pinned.Add(b.policy.Bytes())
		}
	}
}

// unpinGroup ends everybody's pin.
func (e *Engine) unpinGroup(g *group) {
	for g.pinned() {
		e.withdrawPin(g, g.pinners[0])
	}
}

// withdrawPin ends the payer's pin, if it has one, and reports whether that was the group's last.
func (e *Engine) withdrawPin(g *group, payer *quota) bool {
	i := slices.Index(g.pinners, payer)
	if i < 0 {
		return false
	}
	if payer != nil {
		payer.add(g, holds{pins: -1})
	}
	if g.pinners = slices.Delete(g.pinners, i, i+1); g.pinned() {
		return false
	}
	e.pinChanges++
	for _, b := range g.blocks {
		if b.pins--; b.pins == 0 {
			delete(e.pinned, b)
			e.policy.Unpin(b.policy)
			e.top.Pinned.Add(-b.policy.Bytes())
		}
	}
	return true
}
