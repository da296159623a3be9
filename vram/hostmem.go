package vram

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/nofork"
)

// hostGranule is a multiple of every page size that Linux uses.
const hostGranule = 64 << 10

// hostMemory gives host memory the manners of CUDA's virtual memory. Handles
// are ranges of one sparse memory file, and an unmapped address faults.
// So does every address in a forked child, which would otherwise see each later tenant of the memory.
type hostMemory struct {
	fd       int
	closing  sync.Once // or a second Close would close whatever has the number by then
	headroom headroom

	mu      sync.Mutex
	end     int64            // offsets are never reused, so a stale handle cannot alias a live one
	sizes   map[Handle]int64 // by offset
	created int64
}

func newHostMemory() (*hostMemory, error) {
	fd, err := unix.MemfdCreate("tierstore", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	nofork.Descriptor(fd)
	return &hostMemory{fd: fd, end: hostGranule, sizes: map[Handle]int64{}}, nil
}

const unbacked = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE

func (m *hostMemory) Reserve(size int64) (at Ptr, err error) {
	err = m.headroom.grow(func() error {
		p, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_NONE, unbacked)
		at = Ptr(p)
		return err
	})
	if err != nil {
		return 0, fmt.Errorf("reserving %d bytes of addresses: %w", size, err)
	}
	nofork.Memory(uintptr(at), size)
	return at, nil
}

func (m *hostMemory) Unreserve(at Ptr, size int64) error {
	nofork.ForgetMemory(uintptr(at))
	err := m.headroom.shrink(func() error { return unix.MunmapPtr(at.raw(), uintptr(size)) })
	if errors.Is(err, unix.ENOMEM) { // the range is still ours
		nofork.Memory(uintptr(at), size)
	}
	return err
}

// createWithin makes a handle unless all handles together would exceed limit.
func (m *hostMemory) createWithin(size, limit int64) (Handle, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if size > limit-m.created {
		return 0, ErrOutOfMemory
	}
	if err := unix.Ftruncate(m.fd, m.end+size); err != nil {
		return 0, fmt.Errorf("growing shared memory: %w", err)
	}
	h := Handle(m.end)
	m.sizes[h] = size
	m.end += size
	m.created += size
	return h, nil
}

var errBadHandle = errors.New("no such memory handle of that size")

func (m *hostMemory) Destroy(h Handle) error {
	m.mu.Lock()
	size, ok := m.sizes[h]
	delete(m.sizes, h)
	m.created -= size
	m.mu.Unlock()
	if !ok {
		return errBadHandle
	}
	return unix.Fallocate(m.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(h), size)
}

func (m *hostMemory) size(h Handle) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sizes[h]
}

func (m *hostMemory) used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.created
}

func (m *hostMemory) Map(at Ptr, size int64, h Handle) error {
	if m.size(h) != size {
		return errBadHandle
	}
	return m.mapFile(at, size, m.fd, h, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_POPULATE)
}

func (m *hostMemory) mapFile(at Ptr, size int64, fd int, h Handle, protection, flags int) error {
	err := m.headroom.grow(func() error {
		_, err := unix.MmapPtr(fd, int64(h), at.raw(), uintptr(size), protection, unix.MAP_SHARED|unix.MAP_FIXED|flags)
		return err
	})
	if err != nil {
		return fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return nil
}

func (m *hostMemory) Unmap(at Ptr, size int64) error {
	return m.headroom.shrink(func() error {
		_, err := unix.MmapPtr(-1, 0, at.raw(), uintptr(size), unix.PROT_NONE, unbacked|unix.MAP_FIXED)
		return err
	})
}

func (m *hostMemory) Close() (err error) {
	m.headroom.release()
	m.closing.Do(func() { err = unix.Close(m.fd) })
	return err
}
