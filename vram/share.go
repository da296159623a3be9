package vram

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

// sharing is how a device's memory crosses to another process.
type sharing interface {
	export(h Handle) (f *os.File, offset int64, err error)
	// adopt makes a handle of what export gave. The file stays the caller's.
	adopt(f *os.File, offset int64) (Handle, error)
	mapReadOnly(at Ptr, size int64, h Handle) error
	Unmap(at Ptr, size int64) error
	abandon(h Handle) error
}

type gpuSharing struct{ *gpu }

func (g *gpu) sharing() sharing { return gpuSharing{g} }

func (g gpuSharing) export(h Handle) (*os.File, int64, error) {
	fd, err := g.ctx.Export(uintptr(h))
	if err != nil {
		return nil, 0, err
	}
	unix.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "device memory"), 0, nil
}

func (g gpuSharing) adopt(f *os.File, _ int64) (Handle, error) {
	defer runtime.KeepAlive(f)
	return as[Handle](g.ctx.Import(int(f.Fd())))
}

func (g gpuSharing) mapReadOnly(at Ptr, size int64, h Handle) error {
	return explain(g.ctx.MapReadOnly(uintptr(at), size, uintptr(h)))
}

func (g gpuSharing) abandon(h Handle) error { return g.Destroy(h) }

// hostSharing lends the memory file itself, read-only. A handle is an offset in it.
type hostSharing struct {
	*hostMemory

	mu      sync.Mutex
	foreign *os.File // another process's memory file, while any handle is in it
	adopted int
}

func (h host) sharing() sharing { return &hostSharing{hostMemory: h.hostMemory} }
func (s *sim) sharing() sharing { return &hostSharing{hostMemory: s.mem} }

func (s *hostSharing) export(h Handle) (*os.File, int64, error) {
	f, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", s.fd))
	return f, int64(h), err
}

func (s *hostSharing) adopt(f *os.File, offset int64) (Handle, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.foreign == nil {
		fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return 0, err
		}
		s.foreign = os.NewFile(uintptr(fd), f.Name())
	}
	s.adopted++
	return Handle(offset), nil
}

func (s *hostSharing) mapReadOnly(at Ptr, size int64, h Handle) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := unix.MmapPtr(int(s.foreign.Fd()), int64(h), at.raw(), uintptr(size), unix.PROT_READ, unix.MAP_SHARED|unix.MAP_FIXED)
	return err
}

func (s *hostSharing) abandon(Handle) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.adopted--; s.adopted == 0 {
		err, s.foreign = s.foreign.Close(), nil
	}
	return err
}

// Borrower maps the slabs that another process's [Pool] lends, read-only.
// It is not safe for concurrent use. The caller sees to it that no queued work
// uses an address that a call changes.
type Borrower struct {
	dev     Device
	sharing sharing
	slabs   map[uint64]*borrowed
	at      map[Ptr]*borrowed // by the address of a fixed block
}

type borrowed struct {
	handle Handle
	size   int64
	window window // once a floating block has been in it
	homes  map[Ptr]struct{}
}

// NewBorrower returns a borrower with nothing mapped.
func NewBorrower(dev Device) *Borrower {
	return &Borrower{dev: dev, sharing: dev.sharing(), slabs: map[uint64]*borrowed{}, at: map[Ptr]*borrowed{}}
}

// Has reports whether a slab has been adopted.
func (b *Borrower) Has(slab uint64) bool { return b.slabs[slab] != nil }

// Adopt takes in what [Pool.Lend] gave. The file stays the caller's.
func (b *Borrower) Adopt(loan Loan, f *os.File) error {
	handle, err := b.sharing.adopt(f, loan.Offset)
	if err == nil {
		b.slabs[loan.Slab] = &borrowed{handle: handle, size: loan.Size, homes: map[Ptr]struct{}{}}
	}
	return err
}

// Bind returns the address of a block that lies at where, in an adopted slab. It calls the driver only if the block has moved.
func (b *Borrower) Bind(block *Block, where Location) (_ Ptr, err error) {
	s := b.slabs[where.Slab]
	if s == nil || s.size != block.kind.slab || where.Offset < 0 || where.Offset > s.size-block.kind.slot {
		return 0, errors.New("the lender's memory does not match the block")
	}
	if block.kind.floating {
		err = s.window.open(b.dev, s.size, s.handle, b.sharing.mapReadOnly)
		return s.window.at + Ptr(where.Offset), err
	}
	if b.at[block.home] == s {
		return block.home, nil
	}
	if err := b.Unbind(block); err != nil {
		return 0, err
	}
	if err := b.sharing.mapReadOnly(block.home, s.size, s.handle); err != nil {
		return 0, err
	}
	b.at[block.home], s.homes[block.home] = s, struct{}{}
	return block.home, nil
}

// Unbind unmaps a fixed block's address.
func (b *Borrower) Unbind(block *Block) error {
	if block.kind.floating {
		return nil
	}
	return b.unmap(block.home)
}

func (b *Borrower) unmap(home Ptr) error {
	s := b.at[home]
	if s == nil {
		return nil
	}
	if err := b.sharing.Unmap(home, s.size); err != nil {
		return err
	}
	delete(s.homes, home)
	delete(b.at, home)
	return nil
}

// Return unmaps a slab everywhere and lets go of it. It can be tried again after an error.
func (b *Borrower) Return(slab uint64) error {
	s := b.slabs[slab]
	if s == nil {
		return nil
	}
	for home := range s.homes {
		if err := b.unmap(home); err != nil {
			return err
		}
	}
	if err := s.window.close(b.dev, s.size, b.sharing.Unmap); err != nil {
		return err
	}
	delete(b.slabs, slab)
	return b.sharing.abandon(s.handle)
}

// Close returns every slab.
func (b *Borrower) Close() (err error) {
	for slab := range b.slabs {
		err = errors.Join(err, b.Return(slab))
	}
	return err
}
