// Package declare tells the pool and the policy of a layout's blocks. A store, its
// clients and a forecast of it so agree on what each block takes.
package declare

import (
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Memory returns new device memory for block i, given the address of the dense range.
func Memory(l *layout.Layout, i int, base vram.Ptr) *vram.Block {
	b := &l.Blocks[i]
	if b.Expert {
		return vram.Floating(b.Size, l.Granule)
	}
	return vram.Fixed(base+vram.Ptr(b.Offset), b.Size)
}

// To adds the layout to a policy. The blocks and groups come back in the layout's order.
func To(p *prefetch.Policy, l *layout.Layout) (*prefetch.Model, []*prefetch.Block, []*prefetch.Group) {
	model := p.AddModel()
	blocks := make([]*prefetch.Block, len(l.Blocks))
	for i, b := range l.Blocks {
		blocks[i] = model.AddBlock(Memory(l, i, 0).Cost())
		if !b.Expert && b.Size != l.BlockSize {
			blocks[i].Favor() // no other block can take its memory
		}
	}
	groups := make([]*prefetch.Group, len(l.Groups))
	for i, g := range l.Groups {
		members := make([]*prefetch.Block, len(g.Blocks))
		for j, b := range g.Blocks {
			members[j] = blocks[b]
		}
		groups[i] = model.AddGroup(members, g.Expert)
	}
	return model, blocks, groups
}
