package forecast

import (
	"context"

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

func packedShare(set *pack.Set, tensors []checkpoint.Tensor) float64 {
	if r := set.Report(); set.Complete() && r.Bytes > 0 {
		return float64(r.PackedBytes) / float64(r.Bytes)
	}
	return pack.Estimate(tensors)
}

// travelling returns what so many bytes of a block come to on their way. A frame
// that a block's edge cuts travels with both blocks.
func (m *Model) travelling(bytes int64) int64 {
	if m.packedShare == 0 {
		return bytes
	}
	return min(int64(m.packedShare*float64(bytes+codec.FrameSize)), bytes)
}

func (m *Model) withScratch(bytes int64) int64 {
	if m.packedShare == 0 {
		return bytes
	}
	return pipeline.WithScratch(bytes, m.device.Granule)
}

// room returns what the top tier has for blocks.
func (m *Model) room(s Scenario) int64 {
	if m.packedShare == 0 {
		return m.top(s)
	}
	return max(m.top(s)-pipeline.ScratchFor(m.top(s), m.device.Granule), 0)
}
