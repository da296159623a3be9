package table

import (
	"context"
	"unsafe"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/stats"
)

const kindName = "expert table"

// build is called with t.mu held.
func (t *Table) build(ctx context.Context) error {
	kinds, err := t.kinds()
	if err != nil {
		return err
	}
	room, tooLarge, err := t.model.Room(t.Limit, t.Yields)
	if err != nil {
		return err
	}
	pieces, err := t.choosePieces(ctx, kinds)
	if err != nil {
		return err
	}
	bytes, fits := t.lay(kinds, room)
	if !fits {
		return tooLarge(t.String(), bytes)
	}
	if err := t.checkRAM(pieces); err != nil {
		return err
	}
	t.holdings = t.describe(bytes, pieces)
	if t.reservation, err = t.model.Reserve(ctx, kindName, bytes, t.Yields, t); err != nil {
		return err
	}
	ctx, stop := t.reservation.Filling(ctx) // the wait for room too: whoever ousts the table may hold that room, and waits for t.mu
	defer stop()
	if err := t.reservation.Take(ctx); err != nil {
		return err
	}
	if t.kernels, err = t.port.OpenExperts(ctx); err != nil {
		return err
	}
	if err := t.fillRAM(ctx); err != nil {
		return err
	}
	t.rebase()
	if err := t.reset(ctx); err != nil {
		return err
	}
	if err := t.runner.start(t); err != nil {
		return err
	}
	if t.reservation.Filled(); t.Yields {
		t.reservation.Leave(nil)
	}
	return nil
}

func (t *Table) fillRAM(ctx context.Context) error {
	var pieces []*host.Piece
	for i := range t.Layers {
		pieces = append(pieces, t.Layers[i].pieces...)
	}
	memory, err := t.shelf.Keep(ctx, pieces)
	if err != nil {
		return err
	}
	for _, l := range t.Layers {
		for _, piece := range l.pieces {
			source := kernel.Source{At: kernel.Address(memory[0]), Bytes: uint32(piece.Len())}
			if piece.Parcels != nil {
				source.Pieces = uint32(piece.Parcels[0].Pieces)
			}
			l.Pool.Sources, memory = append(l.Pool.Sources, source), memory[1:]
		}
	}

	var state int64
	for _, p := range t.pools {
		state = max(state, p.StateSize())
	}
	scratch, err := t.shelf.Scratch(ctx, state+int64(len(t.pools))*int64(unsafe.Sizeof(kernel.Report{})))
	if err != nil {
		return err
	}
	t.image = scratch[:state]
	for i, p := range t.pools {
		p.Report = &kernel.Words[kernel.Report](scratch[state:])[i]
	}
	return nil
}

// rebase turns the plan's offsets into addresses.
func (t *Table) rebase() {
	base := t.reservation.Base()
	for _, p := range t.pools {
		p.CellMemory, p.State = base+p.CellMemory, base+p.State
		for i := range p.Items {
			p.Items[i].First += base
		}
	}
	for _, l := range t.Layers {
		for i := range l.Stacks {
			l.Stacks[i] += base
		}
	}
}

// reset empties the pools, in memory that has just been taken.
func (t *Table) reset(ctx context.Context) error {
	t.tally.stop()
	for _, p := range t.pools {
		image := t.image[:p.StateSize()]
		if t.asleep { // what the caller has yet to be told of outlasts the report
			t.runner.reported -= int64(p.Report.OutOfRange.Load())
		}
		p.Reset(image)
		end, err := t.port.Upload(p.State, image)
		if err != nil {
			return err
		}
		if err := end.Wait(context.WithoutCancel(ctx)); err != nil {
			return err
		}
	}
	t.tally.start(t.pools)
	return nil
}

// describe has every expert in RAM, since the host does not know which are in the top tier too.
func (t *Table) describe(bytes int64, pieces []*host.Piece) engine.Holdings {
	granule := t.port.Info().Granule
	status := backend.HoldingStatus{Kind: kindName, VRAMBytes: (bytes + granule - 1) / granule * granule, Yields: t.Yields}
	for _, p := range pieces {
		status.RAMBytes += p.Len()
	}
	tensors := map[int]stats.Tier{}
	for _, l := range t.Layers {
		raw := l.Experts[0].Bytes()
		if status.StreamedBytes += raw * int64(len(l.Experts)); l.index == 0 {
			cells := min(l.Pool.Cells, l.Pool.Layers*l.Pool.Experts-l.Pool.Slots)
			status.RawBytes, status.PackedBytes = status.RawBytes+raw*int64(l.Pool.Slots), status.PackedBytes+raw*int64(cells)
		}
		for _, expert := range l.Experts {
			for _, item := range expert.Items {
				tensors[item.Tensor] = stats.RAM
			}
		}
	}
	status.StreamedBytes -= status.RawBytes + status.PackedBytes
	return engine.Holdings{Status: status, Tensors: tensors, Resident: status.RawBytes + status.PackedBytes}
}
