package pipeline

import (
	"cmp"
	"context"
	"fmt"
	"sort"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// Move copies from src to the targets, which are in order and all on the host
// or all on the device. A [Packed] source has one, its base on the device. It returns once every byte has been read and its copy
// is queued. Even with an error, the fence, if not nil, ends what was queued.
func (p *Pipeline) Move(ctx context.Context, turn *Turn, src Source, targets ...Target) (*vram.Fence, error) {
	m := &move{Pipeline: p, turn: turn, src: src, targets: targets}
	packed, isPacked := src.(Packed)
	switch {
	case len(targets) == 0 || targets[0].Host != nil || p.ram == nil && !isPacked:
		return nil, m.read(ctx, cutReads(src, 0, src.Len(), maxRead), m.readInPlace)
	case p.ram == nil:
		return nil, m.read(ctx, packed.Parcels, func(parcel pack.Parcel) error {
			return p.unpackOnHost(ctx, targets[0].Device, src, parcel)
		})
	}
	p.moving.RLock()
	defer p.moving.RUnlock()
	return m.stageAll(ctx)
}

// Fill reads src into a RAM entry.
func (p *Pipeline) Fill(ctx context.Context, turn *Turn, src Source, entry *ramcache.Entry) error {
	// Making the entry's memory is work too, and must not crowd out earlier turns.
	ticket, err := p.reading.enter(ctx, turn, 1)
	if err != nil {
		return err
	}
	mem, err := entry.Bytes()
	if ticket.leave(); err != nil {
		return err
	}
	_, err = p.Move(ctx, turn, src, Target{Len: src.Len(), Host: mem})
	return err
}

type move struct {
	*Pipeline
	turn    *Turn
	src     Source
	targets []Target

	mu   sync.Mutex // orders the uploads, so that last is the last
	last *vram.Fence
}

// read runs do on each piece, in parallel and in turn with all other reads.
func (m *move) read(ctx context.Context, pieces []pack.Parcel, do func(pack.Parcel) error) error {
	reads, ctx := errgroup.WithContext(ctx)
	for _, piece := range pieces {
		ticket, err := m.reading.enter(ctx, m.turn, 1)
		if err != nil {
			return cmp.Or(reads.Wait(), err)
		}
		reads.Go(func() error {
			defer ticket.leave()
			return do(piece)
		})
	}
	return reads.Wait()
}

// within returns the parts of the targets that lie in [from, to).
func (m *move) within(from, to int64) (parts []Target) {
	first := sort.Search(len(m.targets), func(i int) bool { return m.targets[i].Off+m.targets[i].Len > from })
	for _, t := range m.targets[first:] {
		if t.Off >= to {
			break
		}
		skip := max(from-t.Off, 0)
		part := Target{Off: t.Off + skip, Len: min(t.Len, to-t.Off) - skip, Device: t.Device + vram.Ptr(skip)}
		if t.Host != nil {
			part.Host = t.Host[skip:][:part.Len]
		}
		parts = append(parts, part)
	}
	return parts
}

func (m *move) readInPlace(piece pack.Parcel) error {
	for _, t := range m.within(piece.Off, piece.Off+piece.Len) {
		if t.Host == nil {
			t.Host = t.Device.Host(t.Len)
		}
		if err := m.src.Read(t.Host, t.Off); err != nil {
			return err
		}
	}
	return nil
}

// stageAll takes the source through the ring, a parcel to a chunk if it has any. The caller has read-locked moving.
func (m *move) stageAll(ctx context.Context) (*vram.Fence, error) {
	size := m.chunkSize(m.src.Len())
	var pieces []pack.Parcel
	if packed, ok := m.src.(Packed); !ok {
		size = min(size, rawChunk)
		pieces = cut(m.src.Len(), size)
	} else if pieces = packed.Parcels; m.MaxParcel() == 0 {
		return nil, fmt.Errorf("%w: the RAM budget has shrunk", ErrCannotUnpack)
	}
	err := m.stagePieces(ctx, pieces, size)
	return m.last, err
}

func (m *move) stagePieces(ctx context.Context, pieces []pack.Parcel, size int64) error {
	chunks, ctx := errgroup.WithContext(ctx)
	for _, piece := range pieces {
		read, share := int64(maxRead), size
		if piece.Pieces == 0 {
			read, share = m.pace.steps(size, m.ring.size())
		}
		c, err := m.takeChunk(ctx, m.turn, size, share)
		if err != nil {
			return cmp.Or(chunks.Wait(), err)
		}
		chunks.Go(func() error {
			defer m.giveBack(c)
			return m.stage(ctx, c, piece, read)
		})
	}
	return chunks.Wait()
}

func (m *move) stage(ctx context.Context, c *chunk, piece pack.Parcel, read int64) error {
	mem, err := m.memory(c)
	if err != nil {
		return err
	}
	err = m.read(ctx, cutReads(m.src, piece.Off, piece.Off+piece.Len, read), func(part pack.Parcel) error {
		began := time.Now()
		err := m.src.Read(mem[part.Off-piece.Off:][:part.Len], part.Off)
		m.pace.observe(part.Len, time.Since(began))
		return err
	})
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if piece.Pieces > 0 {
		var decoded *vram.Fence
		c.busyUntil, decoded, err = m.unpack(m.targets[0].Device, mem[:piece.Len], piece.Pieces, nil)
		m.last = cmp.Or(decoded, m.last)
		return err
	}
	stream, err := m.staged.get(m.Pipeline)
	if err != nil {
		return err
	}
	for _, t := range m.within(piece.Off, piece.Off+piece.Len) {
		copied, err := stream.Upload(t.Device, mem[t.Off-piece.Off:][:t.Len])
		if err != nil {
			return err
		}
		m.last, c.busyUntil = copied, copied
	}
	return nil
}
