package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/trace"
)

// Pin implements [backend.Placement].
func (p *Placement) Pin(ctx context.Context, groups []int) (undo func(), err error) {
	return p.pin(ctx, nil, groups)
}

func (p *Placement) pin(ctx context.Context, q *quota, groups []int) (undo func(), err error) {
	e := p.engine
	var added []int
	err = p.whileLoaded(ctx, q, p.orAll(groups), func(l *Lease) error {
		for g := range l.each {
			if !g.pinned {
				added = append(added, g.index)
				e.pinGroup(g, q)
			}
		}
		err := e.tooLargeError(l) // the budget may have shrunk while they loaded
		if err == nil && q != nil {
			err = q.never(l)
		}
		if err != nil {
			for _, g := range added {
				e.unpinGroup(&p.groups[g])
			}
			return err
		}
		e.trace.note(func(w *trace.Writer) { w.Pin(p.name, l.names()) })
		return nil
	})
	return func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		p.unpin(added)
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
	p.unpin(groups)
	p.engine.serve()
	return nil
}

func (p *Placement) unpin(groups []int) {
	for _, g := range groups {
		p.engine.unpinGroup(&p.groups[g])
	}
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

func (e *Engine) pinGroup(g *group, payer *quota) {
	if g.pinned, g.pinnedBy = true, payer; payer != nil {
		payer.add(g, holds{pins: 1})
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

func (e *Engine) unpinGroup(g *group) {
	if !g.pinned {
		return
	}
	if g.pinnedBy != nil {
		g.pinnedBy.add(g, holds{pins: -1})
	}
	g.pinned, g.pinnedBy = false, nil
	e.pinChanges++
	for _, b := range g.blocks {
		if b.pins--; b.pins == 0 {
			delete(e.pinned, b)
			e.policy.Unpin(b.policy)
			e.top.Pinned.Add(-b.policy.Bytes())
		}
	}
}
