package vram

import (
	"fmt"
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/nofork"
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
		nofork.Descriptor(fd)
		s.foreign = os.NewFile(uintptr(fd), f.Name())
	}
	s.adopted++
	return Handle(offset), nil
}

func (s *hostSharing) mapReadOnly(at Ptr, size int64, h Handle) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.mapFile(at, size, int(s.foreign.Fd()), h, unix.PROT_READ, 0)
}

func (s *hostSharing) abandon(Handle) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.adopted--; s.adopted == 0 {
		err, s.foreign = s.foreign.Close(), nil
	}
	return err
}
