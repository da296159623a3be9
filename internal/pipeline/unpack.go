package pipeline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/vram"
)

// Packed is a Source that holds parcels. Moving it writes their raw bytes.
type Packed struct {
	Source
	Parcels []pack.Parcel
}

// Decoder turns parcels into raw bytes on a pipeline's device.
type Decoder interface {
	// Decode queues the decoding of a parcel that lies in device memory. Its pieces write raw bytes in all, from base on.
	Decode(s vram.StreamID, base, parcel vram.Ptr, size int64, pieces int, raw int64) error
	Close() error
}

// ErrCannotUnpack means that a packed source must be moved raw instead.
var ErrCannotUnpack = errors.New("packed bytes cannot be decoded")

const (
	minScratch = 256 << 10
	maxScratch = 64 << 20
	minParcel  = 32 << 10
	// deviceSlots lets one parcel be decoded and one copied, with as many again queued behind them.
	deviceSlots = 4
	// hostParcel stays in a core's cache between its read and its decoding.
	hostParcel = 512 << 10
)

// ScratchFor returns how much of the top tier's budget decoding takes.
func ScratchFor(budget, granule int64) int64 {
	return max(min(budget/32, maxScratch)/granule*granule, granule, minScratch)
}

// WithScratch returns the least budget that leaves the given bytes beside its scratch.
func WithScratch(bytes, granule int64) int64 {
	for budget := bytes; ; {
		needed := bytes + ScratchFor(budget, granule)
		if needed <= budget {
			return budget
		}
		budget = needed
	}
}

// LeastBudget returns the budget that holds so many bytes of blocks, in a store whose decoding now takes scratch.
func LeastBudget(blocks, scratch, granule int64) int64 {
	if scratch == 0 {
		return blocks
	}
	return max(WithScratch(blocks, granule), blocks+scratch)
}

// unpacker copies parcels into a ring of scratch slots and decodes them from
// there, on two streams, so that decoding one overlaps copying the next.
type unpacker struct {
	parcel  int64
	scratch *vram.Buffer

	ready   chan struct{} // closes once decoder or err is set
	decoder Decoder
	err     error

	vacant chan vram.Ptr // the slots, if the host decodes

	mu               sync.Mutex // keeps the streams' work in the ring's order
	slots            []slot
	next             int
	copying, decodes lazyStream
}

type slot struct {
	at      vram.Ptr
	decoded *vram.Fence
}

// EnableUnpacking takes scratch bytes of device memory, and opens a decoder in the background.
func (p *Pipeline) EnableUnpacking(scratch int64, open func() (Decoder, error)) (err error) {
	u := &unpacker{ready: make(chan struct{})}
	if u.scratch, err = vram.Alloc(p.dev, scratch); err != nil {
		return err
	}
	count := int64(deviceSlots)
	if p.ram == nil {
		count = min(max(scratch/hostParcel, deviceSlots), readers)
		u.parcel, u.vacant = min(scratch/count/vram.Alignment*vram.Alignment, hostParcel), make(chan vram.Ptr, count)
	} else {
		u.parcel = min(scratch/count, ChunkFor(p.budget.Budget()))
	}
	for i := range count {
		at := u.scratch.Ptr + vram.Ptr(i*u.parcel)
		if u.slots = append(u.slots, slot{at: at}); u.vacant != nil {
			u.vacant <- at
		}
	}
	p.unpacker = u
	p.counters.TransientBytesRequested.Add(scratch)
	p.inFlight.Go(func() {
		defer close(u.ready)
		if u.parcel < minParcel {
			u.err = errors.New("a RAM budget under 2 MiB cannot stage them")
		} else if decoder, err := open(); err != nil {
			u.err = err
		} else {
			u.decoder = decoder
		}
	})
	return nil
}

// AwaitDecoder waits until it is known whether packed sources can be moved.
func (p *Pipeline) AwaitDecoder(ctx context.Context) error {
	select {
	case <-p.unpacker.ready:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := p.unpacker.err; err != nil {
		return fmt.Errorf("%w: %w", ErrCannotUnpack, err)
	}
	return nil
}

// Decoder returns the device's decoder, once AwaitDecoder has returned nil.
func (p *Pipeline) Decoder() Decoder { return p.unpacker.decoder }

// CannotUnpack reports whether packed sources have turned out not to be movable.
func (p *Pipeline) CannotUnpack() bool {
	select {
	case <-p.unpacker.ready:
		return p.MaxParcel() == 0
	default:
		return false
	}
}

// MaxParcel returns the largest parcel that can be moved just now, which may be none.
func (p *Pipeline) MaxParcel() int64 {
	u := p.unpacker
	select {
	case <-u.ready:
		if u.err == nil && (p.ram == nil || u.parcel <= ChunkFor(p.budget.Budget())) {
			return u.parcel
		}
	default:
	}
	return 0
}

// unpack queues the copy of a parcel and its decoding to base, after the given
// fences. Even with an error, the fences that it returns end what was queued.
func (p *Pipeline) unpack(base vram.Ptr, parcel []byte, pieces int, after vram.Fences) (copied, decoded *vram.Fence, err error) {
	u := p.unpacker
	copying, err := u.copying.get(p)
	if err != nil {
		return nil, nil, err
	}
	decodes, err := u.decodes.get(p)
	if err != nil {
		return nil, nil, err
	}
	raw := codec.RawBytes(parcel, pieces)

	u.mu.Lock()
	defer u.mu.Unlock()
	s := &u.slots[u.next]
	u.next = (u.next + 1) % len(u.slots)
	if s.decoded != nil {
		if err := copying.After(s.decoded); err != nil {
			return nil, nil, err
		}
	}
	if copied, err = copying.Upload(s.at, parcel); err != nil {
		return nil, nil, err
	}
	for _, f := range append(after[:len(after):len(after)], copied) {
		if err := decodes.After(f); err != nil {
			return copied, nil, err
		}
	}
	started := time.Now()
	began, decoded, err := decodes.Timed(func(id vram.StreamID) error {
		return u.decoder.Decode(id, base, s.at, int64(len(parcel)), pieces, raw)
	})
	if err != nil {
		return copied, nil, err
	}
	s.decoded = decoded
	enqueue := time.Since(started)
	p.after(decoded, func() {
		from, fromOK := began.Time()
		to, toOK := decoded.Time()
		wall := time.Since(started)
		p.counters.Dispatch(wall, enqueue, wall-enqueue, to-from, fromOK && toOK)
	})
	return copied, decoded, nil
}

// unpackOnHost reads a parcel into a slot and decodes it there and then.
func (p *Pipeline) unpackOnHost(ctx context.Context, base vram.Ptr, src Source, parcel pack.Parcel) error {
	u := p.unpacker
	select {
	case at := <-u.vacant:
		defer func() { u.vacant <- at }()
		if err := src.Read(at.Host(parcel.Len), parcel.Off); err != nil {
			return err
		}
		return u.decoder.Decode(0, base, at, parcel.Len, parcel.Pieces, 0)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (u *unpacker) close() error {
	err := errors.Join(u.copying.close(), u.decodes.close(), u.scratch.Free())
	if u.decoder != nil {
		err = errors.Join(err, u.decoder.Close())
	}
	return err
}

// Unpack queues the copy and the decoding of parcels that lie in pinned memory. Even with an error, the fence, if not nil, ends what was queued.
func (p *Pipeline) Unpack(base vram.Ptr, mem []byte, parcels []pack.Parcel) (end *vram.Fence, _ error) {
	for _, parcel := range parcels {
		copied, decoded, err := p.unpack(base, mem[parcel.Off:][:parcel.Len], parcel.Pieces, nil)
		if end = cmp.Or(decoded, copied, end); err != nil {
			return end, err
		}
	}
	return end, nil
}
