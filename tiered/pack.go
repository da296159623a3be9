package tiered

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/prefetch"
)

const (
	// packAfter is how long after the latest first fetch of any block the background may pack.
	packAfter = 100 * time.Millisecond
	// decoderPatience is how long Load waits for the decoder: enough to load a compiled one, not to compile.
	decoderPatience = 50 * time.Millisecond
)

// packedForm is a block as the cache folder has it. It is guarded by Store.mu.
type packedForm struct {
	image *pack.Image // nil if there is none, or none that gains
	asOf  uint64      // one more than the set's generation when image was last looked for
}

// enablePacking sets the scratch memory aside.
func (s *Store) enablePacking() error {
	scratch := pipeline.ScratchFor(s.top.Budget(), s.dev.Info().Granule)
	if err := s.pool.SetAside(scratch); err != nil {
		return fmt.Errorf("%w: packing needs %d bytes of the %s budget for decoding; raise it, or do without", ErrArgument, scratch, s.topTier)
	}
	if err := s.pipe.EnableUnpacking(s.ctx, scratch, s.cache); err != nil {
		return err
	}
	s.scratch, s.packing = scratch, make(chan struct{}, 1)
	s.calls.Go(func() {
		if err := s.pipe.AwaitDecoder(s.ctx); errors.Is(err, pipeline.ErrCannotUnpack) && s.ctx.Err() == nil {
			s.opts.Logger.Warn("moving raw bytes", "cause", err)
		}
	})
	return nil
}

// leastBudget returns the budget that a store like this one needs to hold so many bytes of blocks.
func (s *Store) leastBudget(blocks int64) int64 {
	scratch := s.scratch
	if s.link != nil {
		scratch = s.link.lender.Scratch
	}
	if scratch == 0 {
		return blocks
	}
	return max(pipeline.WithScratch(blocks, s.dev.Info().Granule), blocks+scratch)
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
// packs in the background. progress, if not nil, hears of each further stretch of bytes.
func (m *Model) Pack(ctx context.Context, progress func(bytes int64)) error {
	s := m.store
	if s.link != nil {
		return m.forward(ctx, wire.Pack, m.attachedAs.Model)
	}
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

// packInBackground is called with Store.mu held.
func (m *Model) packInBackground() {
	s := m.store
	if m.packs == nil || m.packing || m.packs.Complete() || m.usable() != nil {
		return
	}
	m.packing = true
	m.work.Go(func() {
		select {
		case s.packing <- struct{}{}: // one model at a time
		case <-m.ctx.Done():
			return
		}
		defer func() { <-s.packing }()
		err := s.pipe.AwaitDecoder(m.ctx)
		if err == nil {
			err = m.checkRoomToPack()
		}
		if err == nil {
			_, err = m.packs.Pack(m.ctx, pack.PackOptions{Workers: max(runtime.GOMAXPROCS(0)/4, 1), Pause: s.untilFirstLoadsEnd})
		}
		if err != nil && m.ctx.Err() == nil && !errors.Is(err, pipeline.ErrCannotUnpack) {
			s.opts.Logger.Warn("packing stopped; the rest moves raw", "model", text.Safe(m.name), "cause", err)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		m.packing = err != nil // no second try
	})
}

// checkRoomToPack keeps work that nobody asked for from evicting published weights, which cannot be made again.
func (m *Model) checkRoomToPack() error {
	folder, err := m.store.cache.List(m.ctx)
	if missing := m.packs.Report().MissingBytes; err == nil && folder.Bytes+missing > folder.Limit {
		return fmt.Errorf("the cache folder lacks room for %s more; prune it, raise its limit, or run `tierctl pack`, which evicts", size.Format(missing))
	}
	return err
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

// untilFirstLoadsEnd waits until no model has been loading for the first time for a while.
func (s *Store) untilFirstLoadsEnd(ctx context.Context) error {
	for {
		s.mu.Lock()
		quiet := time.Until(s.lastFirstLoad.Add(packAfter))
		if s.firstLoads > 0 {
			quiet = packAfter
		}
		s.mu.Unlock()
		if quiet <= 0 {
			return nil
		}
		select {
		case <-time.After(quiet):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// noteFirstLoad counts one beginning or ending. It is called with Store.mu held.
func (s *Store) noteFirstLoad(change int) {
	if s.opts.Pack {
		s.firstLoads, s.lastFirstLoad = s.firstLoads+change, time.Now()
	}
}

// cargo is a block in the form in which it travels.
type cargo struct {
	pipeline.Source
	stored int64 // what reading it takes from files
	room   int64 // what it takes of the RAM tier
	packed bool
}

func (b *block) raw() cargo {
	return cargo{Source: b.source, stored: b.source.Bytes(), room: b.source.Len()}
}

// cargo returns the block's packed form if that is to be had, and else its raw one.
func (b *block) cargo() cargo {
	packs := b.model.packs
	if packs == nil {
		return b.raw()
	}
	parcel := b.model.store.pipe.MaxParcel()
	if parcel == 0 {
		return b.raw()
	}
	if now := packs.Generation() + 1; b.image == nil && b.asOf != now {
		b.image, b.asOf = packs.Image(b.source.Ranges(), parcel), now
	}
	if b.image == nil {
		return b.raw()
	}
	// A few sizes, so that one entry's buffer can serve the next.
	step := max(b.model.layout.BlockSize/128, 1)
	return cargo{
		Source: pipeline.Packed{Source: b.image, Parcels: b.image.Parcels},
		stored: b.image.Stored(), room: (b.image.Len() + step - 1) / step * step, packed: true,
	}
}

// forgetPacked is for when the block's packed form has failed.
func (b *block) forgetPacked() {
	s := b.model.store
	if b.held.packed && b.reading == nil {
		s.letGo(b)
		s.ram.Drop(b.key + 1)
	}
	b.packedForm = packedForm{}
	b.model.packInBackground()
}

func ramCost(b *prefetch.Block) int64 { return b.Ref.(*block).cargo().room }

// lostPacking reports whether err is of the packed form alone, so that the raw one may still work.
func lostPacking(err error) bool {
	return errors.Is(err, pack.ErrLost) || errors.Is(err, pipeline.ErrCannotUnpack)
}
