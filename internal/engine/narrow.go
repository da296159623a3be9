package engine

import (
	"context"
	"slices"

	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/internal/layout"
)

// A model that streams may begin in its manifest's wide blocks, which need less remapping but more room
// for a lease. So that this fails no request, it goes over to the narrow ones for good once it is cramped:
// by a lower budget, a pin, a lease that finds no room, or a client, which maps by the narrow ones.
// Its addresses stay. All but Narrow are called with Engine.mu held.

func (p *Placement) wide() bool { return p.cut != p.manifest.Layout }

// useBlocks makes those of a layout the model's.
func (p *Placement) useBlocks(cut *layout.Layout) {
	if p.cut, p.blocks = cut, p.all[:len(p.manifest.Blocks)]; p.wide() {
		p.blocks = p.all[len(p.manifest.Blocks):]
	}
	for i := range p.groups {
		p.groups[i].setBlocks(p.blocks, cut.Groups[i].Blocks)
	}
}

// mayNarrow reports whether the model is wide, and nothing but leases and loads keeps it so.
func (p *Placement) mayNarrow() bool {
	return p.wide() && p.policy != nil && !slices.ContainsFunc(p.groups, func(g group) bool { return g.pinned() })
}

// narrowsSoon reports whether the model is cramped, and nothing but loads keeps it wide.
func (p *Placement) narrowsSoon() bool {
	return p.cramped && p.mayNarrow() && !slices.ContainsFunc(p.engine.leases(), func(l *Lease) bool { return l.placement == p })
}

// narrow goes over to the narrow blocks if that is due. While loads are in the way, it abandons them and returns one.
func (p *Placement) narrow() (underWay *load) {
	if !p.narrowsSoon() {
		return nil
	}
	if underWay = p.engine.abandonLoads(func(l *load) bool { return l.block.placement == p }); underWay != nil {
		return underWay
	}
	blocks := declare.Again(p.policy, p.manifest.Layout) // evicts the wide ones
	p.useBlocks(p.manifest.Layout)
	for i := range p.blocks {
		p.blocks[i].policy, blocks[i].Ref = blocks[i], &p.blocks[i]
	}
	p.engine.fileClaims()
	return nil
}

// Narrow makes the model fit for a client. It reports false if leases or pins prevent that just now, or if ctx ends.
func (p *Placement) Narrow(ctx context.Context) bool {
	for {
		p.engine.mu.Lock()
		p.cramped = true
		underWay, wide := p.narrow(), p.wide()
		p.engine.mu.Unlock()
		if underWay == nil || underWay.wait(ctx) != nil {
			return !wide
		}
	}
}

// cramp marks the wide models that match.
func (e *Engine) cramp(matches func(*Placement) bool) {
	for _, p := range e.placements {
		p.cramped = p.cramped || p.wide() && matches(p)
	}
}

// leastBlocks returns a group's blocks as they would be if its model were cramped.
func (p *Placement) leastBlocks(g *group) (blocks []*block) {
	if !p.mayNarrow() {
		return g.blocks
	}
	for _, b := range p.manifest.Groups[g.index].Blocks {
		blocks = append(blocks, &p.all[b])
	}
	return blocks
}
