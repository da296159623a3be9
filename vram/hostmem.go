package vram

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// hostGranule is a multiple of every page size that Linux uses.
const hostGranule = 64 << 10

// hostMemory gives host memory the manners of CUDA's virtual memory. Handles
// are ranges of one sparse memory file, and an unmapped address faults.
type hostMemory struct {
	fd      int
	closing sync.Once // or a second Close would close whatever has the number by then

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
	return &hostMemory{fd: fd, end: hostGranule, sizes: map[Handle]int64{}}, nil
}

const unbacked = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE

func (m *hostMemory) Reserve(size int64) (Ptr, error) {
	at, err := unix.MmapPtr(-1, 0, nil, uintptr(size), unix.PROT_NONE, unbacked)
	if err != nil {
		return 0, fmt.Errorf("reserving %d bytes of addresses: %w", size, err)
	}
	return Ptr(at), nil
}

func (m *hostMemory) Unreserve(at Ptr, size int64) error {
	return unix.MunmapPtr(at.raw(), uintptr(size))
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
	const flags = unix.MAP_SHARED | unix.MAP_FIXED | unix.MAP_POPULATE
	if _, err := unix.MmapPtr(m.fd, int64(h), at.raw(), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, flags); err != nil {
		return fmt.Errorf("mapping %d bytes: %w; if memory is free, raise vm.max_map_count", size, err)
	}
	return nil
}

func (m *hostMemory) Unmap(at Ptr, size int64) error {
	_, err := unix.MmapPtr(-1, 0, at.raw(), uintptr(size), unix.PROT_NONE, unbacked|unix.MAP_FIXED)
	return err
}

func (m *hostMemory) Close() (err error) {
	m.closing.Do(func() { err = unix.Close(m.fd) })
	return err
}
