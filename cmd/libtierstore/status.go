package main

// #include "bridge.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var errWaiting = errors.New("still waiting")

// statuses is in order of precedence, for errors that match several.
var statuses = []struct {
	err    error
	status C.tierstore_status
}{
	{context.Canceled, C.TIERSTORE_ERR_CANCELLED},
	{tiered.ErrDisconnected, C.TIERSTORE_ERR_DISCONNECTED},
	{tiered.ErrDeviceLost, C.TIERSTORE_ERR_DEVICE_LOST},
	{tiered.ErrNotFound, C.TIERSTORE_ERR_NOT_FOUND},
	{tiered.ErrArgument, C.TIERSTORE_ERR_ARGUMENT},
	{tiered.ErrClosed, C.TIERSTORE_ERR_CLOSED},
	{tiered.ErrReleased, C.TIERSTORE_ERR_CLOSED},
	{tiered.ErrTooLarge, C.TIERSTORE_ERR_TOO_LARGE},
	{tiered.ErrBusy, C.TIERSTORE_ERR_BUSY},
	{tiered.ErrLeased, C.TIERSTORE_ERR_LEASED},
	{tiered.ErrDamaged, C.TIERSTORE_ERR_DAMAGED},
	{tiered.ErrCacheFull, C.TIERSTORE_ERR_CACHE},
	{tiered.ErrCacheUnwritable, C.TIERSTORE_ERR_CACHE},
	{tiered.ErrCacheVersion, C.TIERSTORE_ERR_CACHE},
	{tiered.ErrChanged, C.TIERSTORE_ERR_CHANGED},
	{tiered.ErrInvalidCheckpoint, C.TIERSTORE_ERR_CHECKPOINT},
	{tiered.ErrNoDevice, C.TIERSTORE_ERR_DEVICE},
	{tiered.ErrOutOfMemory, C.TIERSTORE_ERR_DEVICE},
	{vram.ErrCapturing, C.TIERSTORE_ERR_DEVICE},
	{fs.ErrNotExist, C.TIERSTORE_ERR_NO_FILE},
	{tiered.ErrOrigin, C.TIERSTORE_ERR_ORIGIN},
}

// enter runs the body of an exported function. That is on the caller's thread,
// so a failure is recorded there.
func enter(body func() error) C.tierstore_status {
	err := contain(body)
	switch {
	case err == nil:
		return C.TIERSTORE_OK
	case errors.Is(err, errWaiting):
		return C.TIERSTORE_WAITING
	}
	var needed int64
	if tooLarge, ok := errors.AsType[*tiered.TooLargeError](err); ok {
		needed = tooLarge.Needed
	}
	C.set_failure(C.CString(err.Error()), C.int64_t(needed))
	for _, s := range statuses {
		if errors.Is(err, s.err) {
			return s.status
		}
	}
	return C.TIERSTORE_ERR_OTHER
}

// contain turns a panic into an error.
func contain(do func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("a bug in tierstore, or a bad pointer: %v\n%s", cause, debug.Stack())
		}
	}()
	return do()
}

func badArgument(format string, args ...any) error {
	return fmt.Errorf("%w: %w", tiered.ErrArgument, fmt.Errorf(format, args...))
}
