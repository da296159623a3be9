package pipeline

import (
	"context"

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
	return &Lane{Pipeline: p, consumer: consumer, link: gate{capacity: prefetchBacklog, demandFree: true}, binding: gate{capacity: binders}}
}

// Close waits for the lane's copies.
func (l *Lane) Close() error { return l.stream.close() }

// Destination makes memory ready, and returns it with the fences that must fire before it is written.
type Destination func(context.Context) (vram.Ptr, vram.Fences, error)

// Upload is a copy of a RAM entry that has its place in line.
type Upload struct {
	lane   *Lane
	size   int64
	ticket *ticket
}

// Enqueue gets in line at once, so that uploads keep the order of the calls. Run must follow.
func (l *Lane) Enqueue(turn *Turn, size int64) *Upload {
	return &Upload{lane: l, size: size, ticket: l.link.join(turn, min(size, maxPiece))}
}

// Run waits for the upload's turn and queues it. It keeps src referenced for as
// long as the device reads it. The fence is as for Move.
func (u *Upload) Run(ctx context.Context, src *ramcache.Entry, to Destination) (last *vram.Fence, err error) {
	l, ticket := u.lane, u.ticket
	defer func() {
		if ticket != nil {
			ticket.leave()
		}
	}()
	mem, err := src.Bytes()
	if err != nil {
		return nil, err
	}
	if mem = mem[:u.size]; !src.Pinned() {
		l.counters.FallbackDispatches.Inc()
		return l.Stage(ctx, ticket.turn, Memory(mem), to)
	}
	if err := ticket.wait(ctx); err != nil {
		return nil, err
	}
	stream, dst, err := l.prepare(ctx, ticket.turn, to)
	if err != nil {
		return nil, err
	}
	for {
		piece := mem[:ticket.weight]
		end, err := stream.Upload(dst, piece)
		if err != nil {
			return last, err
		}
		src.Retain()
		queued := ticket
		l.after(end, func() {
			src.Release()
			queued.leave()
		})
		if last, ticket, mem, dst = end, nil, mem[len(piece):], dst+vram.Ptr(len(piece)); len(mem) == 0 {
			return last, nil
		}
		ticket = l.link.join(queued.turn, min(int64(len(mem)), maxPiece))
		if err := ticket.wait(ctx); err != nil {
			return last, err
		}
	}
}

// prepare orders the lane after the destination's former users. Only the lane's
// own consumer is waited for on the device; others would hold up its later copies.
func (l *Lane) prepare(ctx context.Context, turn *Turn, to Destination) (*vram.Stream, vram.Ptr, error) {
	stream, err := l.stream.get(l.Pipeline)
	if err != nil {
		return nil, 0, err
	}
	dst, fences, err := l.bind(ctx, turn, to)
	if err != nil {
		return nil, 0, err
	}
	for _, f := range fences {
		if f.On(l.consumer) || f.On(stream) {
			err = stream.After(f)
		} else {
			err = f.Wait(ctx)
		}
		if err != nil {
			return nil, 0, err
		}
	}
	return stream, dst, nil
}

func (l *Lane) bind(ctx context.Context, turn *Turn, to Destination) (vram.Ptr, vram.Fences, error) {
	ticket, err := l.binding.enter(ctx, turn, 1)
	if err != nil {
		return 0, nil, err
	}
	defer ticket.leave()
	return to(ctx)
}

// Stage is Move to a destination. It waits on the host for the former users,
// since a staging chunk must not sit behind somebody's kernel.
func (l *Lane) Stage(ctx context.Context, turn *Turn, src Source, to Destination) (*vram.Fence, error) {
	dst, fences, err := l.bind(ctx, turn, to)
	if err != nil {
		return nil, err
	}
	if err := fences.Wait(ctx); err != nil {
		return nil, err
	}
	return l.Move(ctx, turn, src, Target{Len: src.Len(), Device: dst})
}
