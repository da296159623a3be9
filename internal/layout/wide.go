package layout

import "slices"

// blocksPerBudget keeps what the blocks at a lease's two ends waste to a 16th of the budget.
const blocksPerBudget = 32

// Widened returns the same addresses in larger blocks, for a top tier with so much room, or nil if l's should stay.
//
// A model that streams is remapped block by block, which for small blocks takes longer than their copies. Larger
// ones round each lease up further, so they are no larger than lets the model be [Layout.AtEase].
func (l *Layout) Widened(room int64) *Layout {
	if l.DenseSize <= room || slices.ContainsFunc(l.Groups, func(g Group) bool { return g.Expert }) {
		return nil
	}
	for size := powerOfTwo(min(room/blocksPerBudget, maxBlock)); size > l.BlockSize; size /= 2 {
		if wide := l.recut(size); wide.AtEase(room) {
			return wide
		}
	}
	return nil
}

// recut takes a multiple of the block size.
func (l *Layout) recut(size int64) *Layout {
	wide := &Layout{Groups: slices.Clone(l.Groups), DenseSize: l.DenseSize, BlockSize: size, Granule: l.Granule, dense: l.dense}
	wide.cutDense()
	for i := range wide.Groups {
		blocks := slices.Clone(wide.Groups[i].Blocks)
		for j := range blocks {
			blocks[j] /= int(size / l.BlockSize)
		}
		wide.Groups[i].Blocks = slices.Compact(blocks)
	}
	return wide
}

// AtEase reports whether each group fits the room together with the one before it.
func (l *Layout) AtEase(room int64) bool {
	var before int64
	for i := range l.Groups {
		var bytes int64
		for _, b := range l.Groups[i].Blocks {
			bytes += l.Blocks[b].Size
		}
		if before+bytes > room {
			return false
		}
		before = bytes
	}
	return true
}
