package backend

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/vram"
)

// Await waits for the work queued on a stream so far.
func Await(ctx context.Context, stream *vram.Stream) error {
	end, err := stream.Fence()
	if err != nil {
		return err
	}
	return end.Wait(ctx)
}

// MarkEnd returns the end of a lease's work on its stream, or nil if there can be none left.
func MarkEnd(stream *vram.Stream) (*vram.Fence, error) {
	end, err := stream.Fence()
	if err == nil || errors.Is(err, vram.ErrCapturing) {
		return end, err
	}
	// Without a fence only an idle stream is safe. On a lost device the memory will have no other user.
	if !errors.Is(err, vram.ErrLost) {
		if syncErr := stream.Sync(); syncErr != nil && !errors.Is(syncErr, vram.ErrLost) {
			return nil, err
		}
	}
	return nil, nil
}

// Lost returns the cause once the device that alive belongs to is lost. Until then it takes no lock.
func Lost(alive context.Context) error {
	if alive.Err() == nil {
		return nil
	}
	return context.Cause(alive)
}
