package vram

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/size"
)

// Bind puts memory behind a block that has been taken. It returns the address,
// and the fences that must fire before anything is written there. It waits
// only if it has to unmap an address that queued work still uses.
func (p *Pool) Bind(ctx context.Context, b *Block) (Ptr, Fences, error) {
	p.mu.Lock()
	s, remap := b.slot, b.mapped != b.slot.slab
	after, throughHome := slices.Clone(s.uses), slices.Clone(b.uses)
	p.mu.Unlock()

	if err := p.create(ctx, s.slab); err != nil {
		return 0, nil, err
	}
	if b.kind.floating {
		return s.slab.window.at + Ptr(s.offset), after, nil
	}
	if remap {
		if err := throughHome.Wait(ctx); err != nil {
			return 0, nil, err
		}
		if err := p.remap(b, s.slab); err != nil {
			return 0, nil, err
		}
	}
	return b.home, after, nil
}

// remap points b's address at s, or at nothing if s is nil.
func (p *Pool) remap(b *Block, s *slab) error {
	p.mapping.Lock()
	defer p.mapping.Unlock()
	if err := p.unmap(b); err != nil || s == nil {
		return err
	}
	if p.dev.Info().Host {
		// Stale addresses would count against the process's resident size again and again.
		if err := p.unmapAliases(s); err != nil {
			return err
		}
	}
	if err := p.dev.Map(b.home, b.kind.slab, s.handle); err != nil {
		return err
	}
	s.aliases[b] = struct{}{}
	p.setMapped(b, s)
	return nil
}

func (p *Pool) setMapped(b *Block, s *slab) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b.mapped = s
}

// unmap is called with p.mapping held.
func (p *Pool) unmap(b *Block) error {
	if b.mapped == nil {
		return nil
	}
	if err := p.dev.Unmap(b.home, b.kind.slab); err != nil {
		return err
	}
	delete(b.mapped.aliases, b)
	p.setMapped(b, nil)
	return nil
}

func (p *Pool) unmapAliases(s *slab) error {
	for b := range s.aliases {
		if err := p.unmap(b); err != nil {
			return err
		}
	}
	return nil
}

// create gets s its memory from the driver, unless it has some.
func (p *Pool) create(ctx context.Context, s *slab) (err error) {
	s.making.Lock()
	defer s.making.Unlock()
	if !s.made {
		if err := p.commit(ctx, s.kind.slab); err != nil {
			return err
		}
		p.mapping.Lock() // so that a burst of loads leaves the driver free for their copies
		s.handle, err = p.dev.Create(s.kind.slab)
		p.mapping.Unlock()
		if err != nil {
			p.uncommit(s.kind.slab)
			return p.explainShortage(err, s.kind.slab)
		}
		s.made, s.aliases = true, map[*Block]struct{}{}
	}
	if s.kind.floating {
		err = s.window.open(p.dev, s.kind.slab, s.handle, p.dev.Map)
	}
	return err
}

func (p *Pool) explainShortage(err error, request int64) error {
	if !errors.Is(err, ErrOutOfMemory) {
		return err
	}
	return fmt.Errorf("%w: asked for %s with %s of a %s budget in use; other allocations hold the rest of %s, so lower the VRAM budget",
		err, size.Format(request), size.Format(p.mem.Used()-request), size.Format(p.mem.Budget()), p.dev.Info().Name)
}

// commit counts n more bytes as the driver's, first destroying as many doomed slabs as that takes.
func (p *Pool) commit(ctx context.Context, n int64) error {
	return p.reapUntil(ctx, func() bool {
		if p.committed+n > p.mem.Budget() && len(p.doomed) > 0 {
			return false
		}
		p.committed += n
		return true
	})
}

func (p *Pool) uncommit(n int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.committed -= n
}

// Retire unmaps a freed block for good, once queued work has left its address.
func (p *Pool) Retire(ctx context.Context, b *Block) error {
	p.mu.Lock()
	uses := slices.Clone(b.uses)
	p.mu.Unlock()
	if err := uses.Wait(ctx); err != nil && ctx.Err() != nil {
		return err
	}
	return p.remap(b, nil)
}
