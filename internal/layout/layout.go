// Package layout cuts a checkpoint's groups into blocks.
//
// The dense groups lie one after another in a single range of addresses, and
// that range is cut into blocks of one size without regard to tensors or
// groups. Then any block's memory can take any other's, and only the last one
// is rounded up. The price is that neighbouring groups share a block, which is
// why a block is at most an eighth of a typical group. A model that streams
// may have the same range cut into wider ones too: see [Layout.Widened].
//
// An expert is a block by itself, with no fixed address.
package layout

import (
	"iter"
	"math/bits"
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/size"
)

// Alignment is that of every item.
const Alignment = 256

const (
	// maxBlock is large enough that mapping a block takes a fraction of the time of filling it.
	maxBlock = 32 << 20
	// maxBlocks keeps a model of tiny groups from using up the process's mappings.
	maxBlocks      = 4096
	blocksPerGroup = 8
)

// Item is a tensor, or a slice of one, in a group.
type Item struct {
	Name   string
	Tensor int // in the checkpoint
	Shape  []int64
	Region checkpoint.Region
	// Offset is where it lies: in the dense range, or in its expert's block.
	Offset int64
}

// Bytes returns the item's size.
func (it *Item) Bytes() int64 { return it.Region.Run * it.Region.Rows }

// Group is a named list of items.
type Group struct {
	Name   string
	Expert bool
	Items  []Item
	Blocks []int
}

// Bytes returns the size of the group's items.
func (g *Group) Bytes() (n int64) {
	for i := range g.Items {
		n += g.Items[i].Bytes()
	}
	return n
}

// Block is a piece of the dense range, or an expert.
type Block struct {
	Offset  int64 // in the dense range
	Size    int64 // for a dense block, a multiple of the granule
	Expert  bool
	Extents Extents
}

// Layout is where everything lies.
type Layout struct {
	Groups    []Group
	Blocks    []Block // the dense ones first
	DenseSize int64
	BlockSize int64
	Granule   int64

	dense Extents
}

// New lays the groups out for a device of the given granule, filling in their
// Blocks and their items' Offsets. A tensor in several dense groups is placed once.
func New(tensors []checkpoint.Tensor, groups []Group, granule int64) *Layout {
	l := &Layout{Groups: groups, BlockSize: blockSize(groups, granule), Granule: granule}
	l.dense = l.placeDense(tensors)
	l.DenseSize = roundUp(l.dense.Len(), granule)
	l.cutDense()
	for i := range groups {
		if g := &groups[i]; g.Expert {
			l.placeExpert(tensors, g)
		}
	}
	return l
}

func (l *Layout) cutDense() {
	for at := int64(0); at < l.DenseSize; at += l.BlockSize {
		n := min(l.BlockSize, l.DenseSize-at)
		l.Blocks = append(l.Blocks, Block{Offset: at, Size: n, Extents: l.dense.cut(at, at+n)})
	}
}

func (l *Layout) placeDense(tensors []checkpoint.Tensor) (dense Extents) {
	dense = make(Extents, 0, len(tensors))
	wholeAt := make([]int64, len(tensors)) // plus one, so that zero means not placed
	for i := range l.Groups {
		g := &l.Groups[i]
		if g.Expert {
			continue
		}
		for j := range g.Items {
			it := &g.Items[j]
			t := &tensors[it.Tensor]
			switch whole := it.Bytes() == t.Bytes; {
			case it.Bytes() == 0:
				continue
			case whole && wholeAt[it.Tensor] > 0:
				it.Offset = wholeAt[it.Tensor] - 1
			default:
				if dense, it.Offset = dense.Append(t.File, it.Region); whole {
					wholeAt[it.Tensor] = it.Offset + 1
				}
			}
			for b := int(it.Offset / l.BlockSize); int64(b)*l.BlockSize < it.Offset+it.Bytes(); b++ {
				if n := len(g.Blocks); n == 0 || g.Blocks[n-1] != b {
					g.Blocks = append(g.Blocks, b)
				}
			}
		}
		slices.Sort(g.Blocks)
		g.Blocks = slices.Compact(g.Blocks)
	}
	return dense
}

func (l *Layout) placeExpert(tensors []checkpoint.Tensor, g *Group) {
	extents := g.Alone(tensors)
	if len(extents) > 0 {
		g.Blocks = []int{len(l.Blocks)}
		l.Blocks = append(l.Blocks, Block{Size: extents.Len(), Expert: true, Extents: extents})
	}
}

// Alone lays a group out by itself, filling in its items' Offsets.
func (g *Group) Alone(tensors []checkpoint.Tensor) (extents Extents) {
	for j := range g.Items {
		if it := &g.Items[j]; it.Bytes() > 0 {
			extents, it.Offset = extents.Append(tensors[it.Tensor].File, it.Region)
		}
	}
	return extents
}

// Blank returns one dense group of so many bytes, which no file fills. Its blocks are of l's size, or larger if they would be many.
func (l *Layout) Blank(name string, bytes int64) *Layout {
	blank := &Layout{Groups: []Group{{Name: name}}, DenseSize: roundUp(max(bytes, 1), l.Granule), Granule: l.Granule}
	blank.BlockSize = max(l.BlockSize, powerOfTwo(min(bytes/64, maxBlock)))
	for at := int64(0); at < blank.DenseSize; at += blank.BlockSize {
		blank.Groups[0].Blocks = append(blank.Groups[0].Blocks, len(blank.Blocks))
		blank.Blocks = append(blank.Blocks, Block{Offset: at, Size: min(blank.BlockSize, blank.DenseSize-at)})
	}
	return blank
}

// powerOfTwo rounds down, to one at least.
func powerOfTwo(n int64) int64 { return 1 << (bits.Len64(uint64(max(n, 1))) - 1) }

// blockSize is a power of two, so that models of about one size share theirs.
func blockSize(groups []Group, granule int64) int64 {
	var sizes []int64
	var total int64
	for i := range groups {
		if n := groups[i].Bytes(); !groups[i].Expert && n > 0 {
			sizes, total = append(sizes, n), total+n
		}
	}
	want := min(max(size.Typical(sizes)/blocksPerGroup, 2*total/maxBlocks, 1), maxBlock)
	return max(powerOfTwo(want), granule)
}

// Pieces yields the block and the size of each stretch of the group's items that lies in one block.
func (l *Layout) Pieces(g *Group) iter.Seq2[int, int64] {
	return func(yield func(block int, bytes int64) bool) {
		for i := range g.Items {
			it := &g.Items[i]
			for at, end := it.Offset, it.Offset+it.Bytes(); at < end; {
				block, next := int(at/l.BlockSize), min((at/l.BlockSize+1)*l.BlockSize, end)
				if g.Expert {
					block, next = g.Blocks[0], end
				}
				if !yield(block, next-at) {
					return
				}
				at = next
			}
		}
	}
}

func roundUp(n, step int64) int64 { return (n + step - 1) / step * step }
