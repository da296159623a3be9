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
	blocks, members := addBlocks(model, l)
	groups := make([]*prefetch.Group, len(l.Groups))
	for i, g := range l.Groups {
		groups[i] = model.AddGroup(members[i], g.Expert)
	}
	return model, blocks, groups
}

// Again gives a model of which nothing is held the blocks of another layout of the same groups.
func Again(model *prefetch.Model, l *layout.Layout) (blocks []*prefetch.Block) {
	model.Recut(func() (members [][]*prefetch.Block) {
		blocks, members = addBlocks(model, l)
		return members
	})
	return blocks
}

// addBlocks returns all of them, and those of each group.
func addBlocks(model *prefetch.Model, l *layout.Layout) (blocks []*prefetch.Block, members [][]*prefetch.Block) {
	blocks, members = make([]*prefetch.Block, len(l.Blocks)), make([][]*prefetch.Block, len(l.Groups))
	for i, b := range l.Blocks {
		blocks[i] = model.AddBlock(Memory(l, i, 0).Cost())
		if !b.Expert && b.Size != l.BlockSize {
			blocks[i].Favor() // no other block can take its memory
		}
	}
	for i, g := range l.Groups {
		members[i] = make([]*prefetch.Block, len(g.Blocks))
		for j, b := range g.Blocks {
			members[i][j] = blocks[b]
		}
	}
	return blocks, members
}
