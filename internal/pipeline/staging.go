package pipeline

import (
	"context"
	"math/bits"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// chunk is a borrowed staging buffer.
type chunk struct {
	ticket    *ticket
	entry     *ramcache.Entry
	busyUntil *vram.Fence
}

// chunkSize is a power of two, so that chunks are found again on the free lists.
// It holds for as long as p.moving is read-locked.
func (p *Pipeline) chunkSize(total int64) int64 {
	return min(ChunkFor(p.budget.Budget()), 1<<bits.Len64(uint64(max(total, minChunk)-1)))
}

// takeChunk returns size bytes, which count for share in the ring.
func (p *Pipeline) takeChunk(ctx context.Context, turn *Turn, size, share int64) (*chunk, error) {
	ticket, err := p.ring.enter(ctx, turn, max(share, min(ChunkFor(p.budget.Budget()), maxRing/maxChunks)))
	if err != nil {
		return nil, err
	}
	entry, err := p.ram.Scratch(ctx, size)
	if err != nil {
		ticket.leave()
		return nil, err
	}
	p.counters.TransientBytesRequested.Add(size)
	return &chunk{ticket: ticket, entry: entry}, nil
}

// memory is slow the first time that a buffer is used.
func (p *Pipeline) memory(c *chunk) ([]byte, error) {
	mem, err := c.entry.Bytes()
	if err == nil && !c.entry.Pinned() {
		p.counters.FallbackDispatches.Inc()
	}
	return mem, err
}

// giveBack frees a chunk as soon as the device is done with it.
func (p *Pipeline) giveBack(c *chunk) {
	p.after(c.busyUntil, func() {
		c.entry.Release()
		c.ticket.leave()
	})
}

// after runs do when f, which may be nil, has fired.
func (p *Pipeline) after(f *vram.Fence, do func()) {
	if f == nil {
		do()
		return
	}
	fired := f.Done()
	p.inFlight.Go(func() {
		<-fired
		do()
	})
}

// Upload queues a copy from a RAM entry.
func (p *Pipeline) Upload(dst vram.Ptr, src []byte) (*vram.Fence, error) {
	stream, err := p.staged.get(p)
	if err != nil {
		return nil, err
	}
	return stream.Upload(dst, src)
}

// Download queues a copy from the device into staging or a RAM entry.
func (p *Pipeline) Download(dst []byte, src vram.Ptr) (*vram.Fence, error) {
	stream, err := p.staged.get(p)
	if err != nil {
		return nil, err
	}
	return stream.Download(dst, src)
}

// ReadBack copies device memory that nothing is writing into dst, which may lie on the Go heap.
func (p *Pipeline) ReadBack(ctx context.Context, dst []byte, src vram.Ptr) error {
	if p.ram == nil {
		copy(dst, src.Host(int64(len(dst))))
		return nil
	}
	for len(dst) > 0 {
		n, err := p.readChunkBack(ctx, dst, src)
		if err != nil {
			return err
		}
		dst, src = dst[n:], src+vram.Ptr(n)
	}
	return nil
}

func (p *Pipeline) readChunkBack(ctx context.Context, dst []byte, src vram.Ptr) (int, error) {
	p.moving.RLock()
	defer p.moving.RUnlock()
	size := p.chunkSize(maxChunk)
	c, err := p.takeChunk(ctx, p.NewTurn(true), size, size)
	if err != nil {
		return 0, err
	}
	defer p.giveBack(c)
	mem, err := p.memory(c)
	if err != nil {
		return 0, err
	}
	mem = mem[:min(len(dst), len(mem))]
	if c.busyUntil, err = p.Download(mem, src); err != nil {
		return 0, err
	}
	// Not cancellable: the caller may free src as soon as this returns.
	if err := c.busyUntil.Wait(context.WithoutCancel(ctx)); err != nil {
		return 0, err
	}
	return copy(dst, mem), nil
}
