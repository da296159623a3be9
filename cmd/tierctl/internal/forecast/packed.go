package forecast

import (
	"context"
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/nvme"
)

// openPacks is for the sizes alone, which outlast the files.
func openPacks(ctx context.Context, cache *nvme.Cache, tensors []checkpoint.Tensor, files []remote.Source) *pack.Set {
	sources := make([]pack.File, len(files))
	for i, f := range files {
		sources[i] = f
	}
	return pack.Open(ctx, cache, tensors, sources)
}

// packedShares goes by block, since a model's dtypes differ in what they gain.
func (m *Model) packedShares() []float64 {
	shares := slices.Repeat([]float64{1}, len(m.layout.Blocks))
	if m.packs != nil {
		for i := range shares {
			shares[i] = m.packs.Share(m.layout.Blocks[i].Extents.Ranges())
		}
	}
	return shares
}

// travelling returns what so many bytes of a block come to on their way. A frame
// that a block's edge cuts travels with both blocks, unless a block's part of it is smaller plain.
func (m *Model) travelling(block int, bytes int64) int64 {
	share := m.shares[block]
	return min(int64(share*(float64(bytes)+(1-share)*codec.FrameSize)), bytes)
}

func (m *Model) withScratch(bytes int64) int64 {
	if m.packs == nil {
		return bytes
	}
	return pipeline.WithScratch(bytes, m.device.Granule)
}

// room returns what the top tier has for blocks.
func (m *Model) room(s Scenario) int64 {
	if m.packs == nil {
		return m.top(s)
	}
	return max(m.top(s)-pipeline.ScratchFor(m.top(s), m.device.Granule), 0)
}
