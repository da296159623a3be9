package pipeline

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

const (
	// binders lets one block be mapped while another waits for its address.
	binders = 2
	// maxPiece is the most that one copy carries.
	maxPiece = 32 << 20
	// prefetchBacklog is how much may be queued on a lane before prefetch holds
	// back. A queued copy cannot be overtaken, so this bounds a demand's wait,
	// to about 2 ms on PCIe 5, while it hides the host's delays.
	prefetchBacklog = 3 * maxPiece
)

// Lane uploads from the RAM tier for one consumer. It has a stream of its own,
// so that a copy waiting for this consumer's kernels holds up nobody else's.
type Lane struct {
	*Pipeline
	consumer *vram.Stream
	stream   lazyStream
	link     gate
	binding  gate // so that the first block of many is copied while the rest are mapped
}

// NewLane returns the lane of the consumer that works on the given stream, which may be nil.
func (p *Pipeline) NewLane(consumer *vram.Stream) *Lane {
	if consumer != nil {
		p.consumers.Add(1)
	}
	return &Lane{Pipeline: p, consumer: consumer, link: gate{capacity: prefetchBacklog, demandFree: true}, binding: gate{capacity: binders}}
}

// Close waits for the lane's copies.
func (l *Lane) Close() error {
	if l.consumer != nil {
		l.consumers.Add(-1)
	}
	return l.stream.close()
}

// Destination makes memory ready, and returns it with the fences that must fire before it is written.
type Destination func(context.Context) (vram.Ptr, vram.Fences, error)

// Upload is a copy of a RAM entry that has its place in line.
type Upload struct {
	lane   *Lane
	pieces []pack.Parcel
	packed bool
	ticket *ticket
}

// Enqueue gets in line at once, so that uploads keep the order of the calls.
// The entry will hold what was read from src. Run must follow.
func (l *Lane) Enqueue(turn *Turn, src Source) *Upload {
	packed, isPacked := src.(Packed)
	u := &Upload{lane: l, pieces: packed.Parcels, packed: isPacked}
	if !isPacked {
		u.pieces = cut(src.Len(), maxPiece)
	}
	u.ticket = l.link.join(turn, u.pieces[0].Len)
	return u
}

// Run waits for the upload's turn and queues it. It keeps src referenced for as
// long as the device reads it. The fence is as for Move.
func (u *Upload) Run(ctx context.Context, src *ramcache.Entry, to Destination) (last *vram.Fence, err error) {
	l, turn, ticket := u.lane, u.ticket.turn, u.ticket
	defer func() {
		if ticket != nil {
			ticket.leave()
		}
	}()
	mem, err := src.Bytes()
	if err != nil {
		return nil, err
	}
	if !src.Pinned() {
		l.counters.FallbackDispatches.Inc()
		if last, err := l.stageHeld(ctx, turn, u.source(mem), to); !errors.Is(err, errNoStaging) {
			return last, err
		}
	}
	if err := ticket.wait(ctx); err != nil {
		return nil, err
	}
	dst, after, err := l.prepare(ctx, turn, to, u.packed)
	if err != nil {
		return nil, err
	}
	for _, piece := range u.pieces {
		if ticket == nil {
			if ticket, err = l.link.enter(ctx, turn, piece.Len); err != nil {
				return last, err
			}
		}
		copied, end, err := u.queue(dst, mem[piece.Off:][:piece.Len], piece, after)
		src.Retain()
		queued := ticket
		l.after(copied, func() {
			src.Release()
			queued.leave()
		})
		if ticket, after = nil, nil; err != nil {
			return last, err
		}
		last = end
	}
	return last, nil
}

func (u *Upload) source(mem []byte) Source {
	end := u.pieces[len(u.pieces)-1]
	if mem = mem[:end.Off+end.Len]; u.packed {
		return Packed{Memory(mem), u.pieces}
	}
	return Memory(mem)
}

// queue returns when the host memory is free again, and when the destination is written.
func (u *Upload) queue(dst vram.Ptr, mem []byte, piece pack.Parcel, after vram.Fences) (copied, end *vram.Fence, err error) {
	l := u.lane
	if u.packed {
		return l.unpack(dst, mem, piece.Pieces, after)
	}
	stream, err := l.stream.get(l.Pipeline)
	if err != nil {
		return nil, nil, err
	}
	for _, f := range after {
		if err := stream.After(f); err != nil {
			return nil, nil, err
		}
	}
	copied, err = stream.Upload(dst+vram.Ptr(piece.Off), mem)
	return copied, copied, err
}

// prepare returns the destination, and those of its former users that the device
// may wait for. For the others it waits on the host: a stream that waits for one
// consumer's kernel must carry nobody else's copies, and all share the decoder's.
func (l *Lane) prepare(ctx context.Context, turn *Turn, to Destination, packed bool) (dst vram.Ptr, after vram.Fences, err error) {
	dst, fences, err := l.bind(ctx, turn, to)
	if err != nil {
		return 0, nil, err
	}
	for _, f := range fences {
		if f.On(l.consumer) && (!packed || l.consumers.Load() == 1) || l.stream.has(f) || packed && l.unpacker.decodes.has(f) {
			after = append(after, f)
		} else if err := f.Wait(ctx); err != nil {
			return 0, nil, err
		}
	}
	return dst, after, nil
}

func (l *Lane) bind(ctx context.Context, turn *Turn, to Destination) (vram.Ptr, vram.Fences, error) {
	ticket, err := l.binding.enter(ctx, turn, 1)
	if err != nil {
		return 0, nil, err
	}
	defer ticket.leave()
	return to(ctx)
}

// Vacate makes a destination ready for Move. It waits on the host for the former users,
// since a staging chunk must not sit behind somebody's kernel.
func (l *Lane) Vacate(ctx context.Context, turn *Turn, to Destination) (vram.Ptr, error) {
	dst, fences, err := l.bind(ctx, turn, to)
	if err != nil {
		return 0, err
	}
	return dst, fences.Wait(ctx)
}

var errNoStaging = errors.New("no room for staging")

// stageHeld is Vacate and Move from a RAM entry. Under a budget that has shrunk, staging
// may be waiting for that very entry's room, so this never waits for staging
// that is short of room, or paused. The entry is then copied as it is, slowly.
func (l *Lane) stageHeld(ctx context.Context, turn *Turn, src Source, to Destination) (*vram.Fence, error) {
	dst, err := l.Vacate(ctx, turn, to)
	if err != nil {
		return nil, err
	}
	if !l.moving.TryRLock() {
		return nil, errNoStaging
	}
	defer l.moving.RUnlock()
	if l.ram.ScratchRoom() < ChunkFor(l.budget.Budget()) {
		return nil, errNoStaging
	}
	m := &move{Pipeline: l.Pipeline, turn: turn, src: src, targets: []Target{{Len: src.Len(), Device: dst}}}
	return m.stageAll(ctx)
}
