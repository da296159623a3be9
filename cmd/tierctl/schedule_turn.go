package main

import (
	"context"
	"errors"
	"iter"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// turn is a group of a replica's schedule, while its addresses are valid.
type turn struct {
	replica *replica
	group   string
}

func (t turn) Tensors() iter.Seq[tiered.Tensor] { return t.replica.schedule.Tensors(t.group) }

// ReadAt reads up to a piece.
func (t turn) ReadAt(_ context.Context, dst []byte, tensor tiered.Tensor, off int64) error {
	r := t.replica
	return r.porch.read(r.view.Device(), r.stream, dst, tensor.Ptr+vram.Ptr(off))
}

// porch is the memory that a piece is read back through. A kernel fetches it, as an engine's
// would, since a schedule's tensor may lie in pinned RAM. It takes its memory at first use.
type porch struct {
	mu     sync.Mutex
	device *vram.Buffer
	host   []byte // outside the Go heap, as a download needs
}

func (p *porch) read(dev vram.Device, stream vram.StreamID, dst []byte, src vram.Ptr) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.device == nil {
		if p.device, err = vram.Alloc(dev, pieceSize); err != nil {
			return err
		}
	}
	if p.host == nil {
		if p.host, err = unix.Mmap(-1, 0, pieceSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
			return err
		}
	}
	if err = dev.Compute(stream, 0, p.device.Ptr, src, int64(len(dst))); err == nil {
		err = dev.Download(stream, p.host[:len(dst)], p.device.Ptr)
	}
	if err = errors.Join(err, dev.Sync(stream)); err == nil {
		copy(dst, p.host)
	}
	return err
}

func (p *porch) close() (err error) {
	if p.device != nil {
		err = p.device.Free()
	}
	if p.host != nil {
		err = errors.Join(err, unix.Munmap(p.host))
	}
	return err
}
