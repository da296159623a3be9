package schedule

import (
	"context"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// uploaders is how many kept groups are read at once, so that the staging ring stays full.
const uploaders = 4

// step is what one step has to do.
type step struct {
	*Group
	first, end int // of its moves
	issued     int // the moves that are queued once it has been taken
}

// move is one copy into the ring.
type move struct {
	from   []byte
	to     vram.Ptr
	after  int
	parcel pack.Parcel // if it is packed
}

// build is called with s.mu held.
func (s *Schedule) build(ctx context.Context) error {
	plan, places, err := s.plan(ctx)
	if err != nil {
		return err
	}
	s.holdings = s.describe(plan)
	if s.reservation, err = s.model.Reserve(ctx, "schedule", plan.Top, s.Yields, s); err != nil {
		return err
	}
	base := s.reservation.Base()
	for i, place := range places {
		s.Groups[i].Base, s.Groups[i].packed = base+vram.Ptr(place.At), base+vram.Ptr(place.Packed)
	}
	ctx, stop := s.reservation.Filling(ctx) // the wait for room too: whoever ousts the schedule may hold that room, and waits for s.mu
	defer stop()
	if err := s.reservation.Take(ctx); err != nil {
		return err
	}

	var memory map[*Group][]byte
	filling, ctx := errgroup.WithContext(ctx)
	filling.Go(func() error { return s.fillTop(ctx) })
	filling.Go(func() (err error) {
		memory, err = s.fillRAM(ctx)
		return err
	})
	if err := filling.Wait(); err != nil {
		return err
	}
	s.program(plan, base, memory)
	if err := s.runner.start(s); err != nil {
		return err
	}
	if s.reservation.Filled(); s.Yields {
		s.reservation.Leave(nil)
	}
	return nil
}

// kept returns the groups that stay in the top tier, and their pieces.
func (s *Schedule) kept() (groups []*Group, pieces []*host.Piece) {
	for i := range s.Groups {
		if g := &s.Groups[i]; g.Residence <= prefetch.KeptPacked && g.piece.Len() > 0 {
			groups, pieces = append(groups, g), append(pieces, g.piece)
		}
	}
	return groups, pieces
}

func (s *Schedule) fillTop(ctx context.Context) error {
	filling, ctx := errgroup.WithContext(ctx)
	filling.SetLimit(uploaders)
	groups, _ := s.kept()
	for _, g := range groups {
		dst := g.Base
		if g.Residence == prefetch.KeptPacked {
			dst = g.packed
		}
		filling.Go(func() error { return g.piece.Upload(ctx, dst) })
	}
	return filling.Wait()
}

// fillRAM returns the memory of each group that stays in RAM.
func (s *Schedule) fillRAM(ctx context.Context) (map[*Group][]byte, error) {
	var groups []*Group
	var pieces []*host.Piece
	for i := range s.Groups {
		if g := &s.Groups[i]; g.Residence > prefetch.KeptPacked {
			groups, pieces = append(groups, g), append(pieces, g.piece)
		}
	}
	kept, err := s.shelf.Keep(ctx, pieces)
	if err != nil {
		return nil, err
	}
	memory := make(map[*Group][]byte, len(groups))
	for i, g := range groups {
		if memory[g] = kept[i]; g.Residence == prefetch.ReadInRAM {
			g.Base = kernel.Address(kept[i])
		}
	}
	if s.Yields || len(s.Order) == 0 {
		return memory, nil
	}
	words, err := s.shelf.Scratch(ctx, kernel.TurnLogSize(len(s.Order)))
	if err != nil {
		return nil, err
	}
	log, err := kernel.OpenTurnLog(ctx, s.port.Device.Device, words, s.port.Counters)
	if err == nil {
		s.log, s.tally.log = log, log
	}
	return memory, err
}

// program turns the plan's offsets into addresses.
func (s *Schedule) program(plan prefetch.Schedule, base vram.Ptr, memory map[*Group][]byte) {
	s.steps = make([]step, len(s.Order))
	issued := 0
	for i, index := range s.Order {
		g, first := &s.Groups[index], len(s.moves)
		for n := first; n < len(plan.Moves) && plan.Moves[n].Step == i; n++ {
			m := move{from: memory[g], to: base + vram.Ptr(plan.Moves[n].At), after: plan.Moves[n].After}
			if g.Residence == prefetch.StreamedPacked {
				m.parcel = g.piece.Parcels[plan.Moves[n].Parcel]
				m.from = m.from[m.parcel.Off:][:m.parcel.Len]
			}
			s.moves = append(s.moves, m)
		}
		done := first
		if g.Residence == prefetch.StreamedPacked {
			done = len(s.moves)
		}
		for issued < len(plan.Moves) && plan.Moves[issued].After <= done {
			issued++
		}
		s.steps[i] = step{g, first, len(s.moves), issued}
	}
}

// rawBytes returns about what a parcel decodes to, for the counters.
func (g *Group) rawBytes(p pack.Parcel) int64 {
	return min(int64(p.Pieces)*codec.FrameSize, g.extents.Len())
}

func (s *Schedule) describe(plan prefetch.Schedule) engine.Holdings {
	_, top := s.model.Counters()
	granule := s.port.Info().Granule
	h := engine.Holdings{Tensors: map[int]stats.Tier{}, Status: backend.HoldingStatus{
		Kind: "schedule", VRAMBytes: (max(plan.Top, 1) + granule - 1) / granule * granule, RAMBytes: plan.RAM, LinkBytes: plan.Link, Yields: s.Yields,
	}}
	for i := range s.Groups {
		g, tier := &s.Groups[i], top
		switch g.Residence {
		case prefetch.KeptRaw:
			h.Status.RawBytes += g.Bytes()
		case prefetch.KeptPacked:
			h.Status.PackedBytes += g.Bytes()
		default:
			h.Status.StreamedBytes += g.Bytes()
			tier = stats.RAM
		}
		for _, item := range g.Items {
			h.Tensors[item.Tensor] = max(h.Tensors[item.Tensor], tier)
		}
	}
	h.Resident = h.Status.RawBytes + h.Status.PackedBytes
	return h
}
