package vram

import "errors"

// Buffer is plain device memory, outside any budget.
type Buffer struct {
	Ptr Ptr

	dev    Device
	size   int64
	handle Handle
	window window
	freed  bool
}

// Alloc returns at least size bytes of dev's memory.
func Alloc(dev Device, size int64) (*Buffer, error) {
	b := &Buffer{dev: dev, size: roundUp(max(size, 1), dev.Info().Granule)}
	var err error
	if b.handle, err = dev.Create(b.size); err != nil {
		return nil, err
	}
	if err := b.window.open(dev, b.size, b.handle, dev.Map); err != nil {
		return nil, errors.Join(err, b.Free())
	}
	b.Ptr = b.window.at
	return b, nil
}

// Free frees the buffer, without waiting for queued work that uses it. A later
// Free frees only what an error left behind.
func (b *Buffer) Free() error {
	err := b.window.close(b.dev, b.size, b.dev.Unmap)
	if b.freed { // the driver may have given the handle's number to someone else
		return err
	}
	destroyErr := b.dev.Destroy(b.handle)
	b.freed = destroyErr == nil
	return errors.Join(err, destroyErr)
}
