package probe

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/vram"
)

// Link times large copies from pinned memory to a device.
type Link struct {
	dev     vram.Device
	host    []byte
	device  *vram.Buffer
	stream  vram.StreamID
	cleanUp []func() error
}

// NewLink sets up copies of the given size.
func NewLink(dev vram.Device, size int64) (*Link, error) {
	l := &Link{dev: dev}
	if err := l.setUp(size); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *Link) setUp(size int64) (err error) {
	if l.host, err = hugePages(size); err != nil {
		return err
	}
	l.cleanUp = append(l.cleanUp, func() error { return unix.Munmap(l.host) })
	if err = l.dev.Pin(l.host); err != nil {
		return err
	}
	l.cleanUp = append(l.cleanUp, func() error { return l.dev.Unpin(l.host) })
	if l.device, err = vram.Alloc(l.dev, size); err != nil {
		return err
	}
	l.cleanUp = append(l.cleanUp, l.device.Free)
	if l.stream, err = l.dev.NewStream(); err != nil {
		return err
	}
	l.cleanUp = append(l.cleanUp, func() error { return l.dev.DestroyStream(l.stream) })
	_, err = l.Speed() // the first copy is slower
	return err
}

// Speed returns the bytes a second of one copy.
func (l *Link) Speed() (float64, error) {
	began := time.Now()
	if err := l.dev.Upload(l.stream, l.device.Ptr, l.host); err != nil {
		return 0, err
	}
	err := l.dev.Sync(l.stream)
	return float64(len(l.host)) / time.Since(began).Seconds(), err
}

// Close frees the buffers.
func (l *Link) Close() (err error) {
	for i := len(l.cleanUp) - 1; i >= 0; i-- {
		err = errors.Join(err, l.cleanUp[i]())
	}
	l.cleanUp = nil
	return err
}

// hugePages returns touched anonymous memory, to be freed with unix.Munmap.
func hugePages(size int64) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(mem, unix.MADV_HUGEPAGE) // small pages do too
	for i := 0; i < len(mem); i += 4096 {
		mem[i] = 1
	}
	return mem, nil
}
