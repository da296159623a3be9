package vram

import (
	"context"
	"time"
)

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

// reapUntil destroys doomed slabs, idle ones first, until enough, which runs under p.mu, is true.
func (p *Pool) reapUntil(ctx context.Context, enough func() bool) error {
	for {
		p.mu.Lock()
		if enough() {
			p.mu.Unlock()
			return nil
		}
		s, shrunk := p.claimDoomed(), p.shrunk
		var giveUp <-chan time.Time
		if s == nil && p.onlyLentAreDoomed() {
			giveUp = time.After(recallPatience)
		}
		p.mu.Unlock()
		if s == nil { // others are destroying them all, or still map them
			select {
			case <-shrunk:
				continue
			case <-giveUp:
				return ErrStillLent
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		err := p.destroy(ctx, s)
		p.mu.Lock()
		if p.doomed[s] = false; err == nil {
			delete(p.doomed, s)
			p.committed -= s.kind.slab
		}
		p.signalShrunk()
		p.mu.Unlock()
		if err != nil {
			return err
		}
	}
}

func (p *Pool) claimDoomed() (best *slab) {
	looked := 0
	for s, claimed := range p.doomed {
		if claimed || s.lent > 0 {
			continue
		}
		if best, looked = s, looked+1; looked == vacantLookahead || s.uses().clearFor(nil) {
			break
		}
	}
	if best != nil {
		p.doomed[best] = true
	}
	return best
}

// uses returns the work that may still touch a doomed slab.
func (s *slab) uses() (all Fences) {
	for i := range s.slots {
		for _, f := range s.slots[i].uses {
			all = all.With(f)
		}
	}
	return all
}

// destroy can be tried again after an error.
func (p *Pool) destroy(ctx context.Context, s *slab) error {
	if err := s.uses().Wait(ctx); err != nil && ctx.Err() != nil { // a failed device touches nothing
		return err
	}
	p.mapping.Lock()
	defer p.mapping.Unlock()
	if err := p.unmapAliases(s); err != nil {
		return err
	}
	if err := s.window.close(p.dev, s.kind.slab, p.dev.Unmap); err != nil {
		return err
	}
	return p.dev.Destroy(s.handle)
}

// Reap gives the driver back the slabs that were shed, as soon as queued work has left them.
func (p *Pool) Reap(ctx context.Context) error {
	return p.reapUntil(ctx, func() bool { return len(p.doomed) == 0 })
}

func (p *Pool) signalShrunk() {
	close(p.shrunk)
	p.shrunk = make(chan struct{})
}

// onlyLentAreDoomed reports whether waiting for the doomed slabs means waiting for borrowers.
func (p *Pool) onlyLentAreDoomed() bool {
	for s := range p.doomed {
		if s.lent == 0 {
			return false
		}
	}
	return true
}
