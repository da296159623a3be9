package pipeline

import (
	"cmp"
	"context"
	"sort"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// Move copies from src to the targets, which are in order and all on the host
// or all on the device. It returns once every byte has been read and its copy
// is queued. Even with an error, the fence, if not nil, ends what was queued.
func (p *Pipeline) Move(ctx context.Context, turn *Turn, src Source, targets ...Target) (*vram.Fence, error) {
	m := &move{Pipeline: p, turn: turn, src: src, targets: targets}
	if len(targets) == 0 || targets[0].Host != nil || p.ram == nil {
		return nil, m.read(ctx, 0, src.Len(), m.readInPlace)
	}
	err := m.stageAll(ctx)
	return m.last, err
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

// read runs do on pieces of [from, to), in parallel and in turn with all other reads.
func (m *move) read(ctx context.Context, from, to int64, do func(from, to int64) error) error {
	pieces, ctx := errgroup.WithContext(ctx)
	for off := from; off < to; off += maxRead {
		ticket, err := m.reading.enter(ctx, m.turn, 1)
		if err != nil {
			return cmp.Or(pieces.Wait(), err)
		}
		pieces.Go(func() error {
			defer ticket.leave()
			return do(off, min(off+maxRead, to))
		})
	}
	return pieces.Wait()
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

func (m *move) readInPlace(from, to int64) error {
	for _, t := range m.within(from, to) {
		if t.Host == nil {
			t.Host = t.Device.Host(t.Len)
		}
		if err := m.src.Read(t.Host, t.Off); err != nil {
			return err
		}
	}
	return nil
}

func (m *move) stageAll(ctx context.Context) error {
	m.moving.RLock()
	defer m.moving.RUnlock()
	size := m.chunkSize(m.src.Len())
	chunks, ctx := errgroup.WithContext(ctx)
	for off := int64(0); off < m.src.Len(); off += size {
		c, err := m.takeChunk(ctx, m.turn, size)
		if err != nil {
			return cmp.Or(chunks.Wait(), err)
		}
		chunks.Go(func() error {
			defer m.giveBack(c)
			return m.stage(ctx, c, off, min(off+size, m.src.Len()))
		})
	}
	return chunks.Wait()
}

// stage takes [start, end) through one chunk.
func (m *move) stage(ctx context.Context, c *chunk, start, end int64) error {
	mem, err := m.memory(c)
	if err != nil {
		return err
	}
	err = m.read(ctx, start, end, func(from, to int64) error { return m.src.Read(mem[from-start:to-start], from) })
	if err != nil {
		return err
	}
	stream, err := m.staged.get(m.Pipeline)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.within(start, end) {
		copied, err := stream.Upload(t.Device, mem[t.Off-start:][:t.Len])
		if err != nil {
			return err
		}
		m.last, c.busyUntil = copied, copied
	}
	return nil
}
