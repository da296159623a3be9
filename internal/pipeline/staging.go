package pipeline

import (
	"context"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// chunk is a borrowed staging buffer.
type chunk struct {
	entry     *ramcache.Entry
	mem       []byte
	busyUntil *vram.Fence
}

func (p *Pipeline) takeChunk(ctx context.Context, size int64) (c *chunk, err error) {
	if err := p.ring.Acquire(ctx, 1); err != nil {
		return nil, context.Cause(ctx)
	}
	c = &chunk{}
	if c.entry, err = p.ram.Scratch(ctx, size); err != nil {
		p.ring.Release(1)
		return nil, err
	}
	if c.mem, err = c.entry.Bytes(); err != nil {
		p.giveBack(c)
		return nil, err
	}
	p.counters.TransientBytesRequested.Add(size)
	if !c.entry.Pinned() {
		p.counters.FallbackDispatches.Inc()
	}
	return c, nil
}

// giveBack frees a chunk as soon as the device is done with it.
func (p *Pipeline) giveBack(c *chunk) {
	p.after(c.busyUntil, func() {
		c.entry.Release()
		p.ring.Release(1)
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
	stream, err := p.staged.get(p)
	if err != nil {
		return 0, err
	}
	p.moving.RLock()
	defer p.moving.RUnlock()
	c, err := p.takeChunk(ctx, ChunkFor(p.counters.RAM.Budget()))
	if err != nil {
		return 0, err
	}
	defer p.giveBack(c)
	mem := c.mem[:min(len(dst), len(c.mem))]
	if c.busyUntil, err = stream.Download(mem, src); err != nil {
		return 0, err
	}
	// Not cancellable: the caller may free src as soon as this returns.
	if err := c.busyUntil.Wait(context.WithoutCancel(ctx)); err != nil {
		return 0, err
	}
	return copy(dst, mem), nil
}

// Fill reads src into a RAM entry.
func (p *Pipeline) Fill(ctx context.Context, turn *Turn, src Source, entry *ramcache.Entry) error {
	// Making the entry's memory is work too, and must not crowd out earlier turns.
	ticket := p.reading.join(turn, 1)
	var mem []byte
	err := ticket.wait(ctx)
	if err == nil {
		mem, err = entry.Bytes()
	}
	if ticket.leave(); err != nil {
		return err
	}
	_, err = p.Move(ctx, turn, src, Target{Len: src.Len(), Host: mem})
	return err
}
