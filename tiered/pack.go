package tiered

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
)

// decoderPatience is how long Load waits for the decoder: enough to load a compiled one, not to compile.
const decoderPatience = 50 * time.Millisecond

// enablePacking sets the scratch memory aside.
func (s *Store) enablePacking() error {
	scratch := pipeline.ScratchFor(s.top.Budget(), s.dev.Info().Granule)
	if err := s.pool.SetAside(scratch); err != nil {
		return fmt.Errorf("%w: packing needs %d bytes of the %s budget for decoding; raise it, or do without", ErrArgument, scratch, s.topTier)
	}
	if err := s.pipe.EnableUnpacking(scratch, func() (pipeline.Decoder, error) { return kernel.OpenParcels(s.ctx, s.dev, s.cache, s.counters) }); err != nil {
		return err
	}
	s.decodeScratch, s.packTurn = scratch, make(chan struct{}, 1)
	s.calls.Go(func() {
		if err := s.pipe.AwaitDecoder(s.ctx); errors.Is(err, pipeline.ErrCannotUnpack) && s.ctx.Err() == nil {
			s.opts.Logger.Warn("moving raw bytes", "cause", err)
		}
	})
	return nil
}

// openPacks finds what the cache folder has of the model.
func (m *Model) openPacks(ctx context.Context) {
	s := m.store
	if !s.opts.Pack {
		return
	}
	files := make([]pack.File, len(m.source.files))
	for i, f := range m.source.files {
		files[i] = f
	}
	m.packs = pack.Open(ctx, s.cache, m.served(), files)
	if m.packs.Complete() {
		ctx, cancel := context.WithTimeout(ctx, decoderPatience)
		defer cancel()
		_ = s.pipe.AwaitDecoder(ctx) // until there is one, bytes move raw
	}
}

// Pack packs what the cache folder lacks of the model, at full speed, and returns
// when the store can use it. It needs [Options.Pack], which without this call
// packs in the background. progress, if not nil, hears of each further
// stretch of bytes. On a connected store the server packs, and progress hears nothing.
func (m *Model) Pack(ctx context.Context, progress func(bytes int64)) error {
	return m.store.placer.pack(ctx, m, progress)
}

func (s local) pack(ctx context.Context, m *Model, progress func(bytes int64)) error {
	if m.packs == nil {
		return fmt.Errorf("%w: the store was opened without packing; set its pack option", ErrArgument)
	}
	ctx, done, err := m.begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	if _, err := m.packs.Pack(ctx, pack.PackOptions{Workers: runtime.GOMAXPROCS(0), Progress: progress}); err != nil {
		return err
	}
	if err := s.pipe.AwaitDecoder(ctx); !errors.Is(err, pipeline.ErrCannotUnpack) {
		return err
	}
	return nil // it has been logged, and each raw fetch is counted
}

// served returns the tensors of those files that have something in a group.
func (m *Model) served() []checkpoint.Tensor {
	used := make([]bool, len(m.files))
	for i := range m.groups {
		for _, item := range m.groups[i].Items {
			used[m.source.Tensors[item.Tensor].File] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(m.source.Tensors), func(t checkpoint.Tensor) bool { return !used[t.File] })
}
