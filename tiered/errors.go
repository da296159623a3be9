package tiered

import (
	"errors"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/vram"
)

// Test for these with [errors.Is]. The message around each gives the cause and the remedy.
var (
	// ErrClosed is returned by a store, consumer or draft that was closed, or a model that was unloaded.
	ErrClosed = errs.ErrClosed
	// ErrNotFound is returned for a group or tensor name that the model or lease
	// lacks, and for a key whose weights must be published again.
	ErrNotFound = errs.ErrNotFound
	// ErrArgument is returned for options, names or slices that cannot be right.
	ErrArgument = errs.ErrArgument
	// ErrTooLarge is returned, in a [*TooLargeError], by an acquire or pin
	// that can never fit, and for a budget that the pins do not fit.
	ErrTooLarge = errs.ErrTooLarge
	// ErrBusy is returned to a consumer that holds leases, when only waiting
	// consumers could make room for more. It should release some and try again.
	// [Store.Record] returns it while another trace is being recorded.
	ErrBusy = errs.ErrBusy
	// ErrLeased is returned by a call that outstanding leases keep from finishing. It names them.
	ErrLeased = errs.ErrLeased
	// ErrDisconnected is returned by a connected store whose server has gone, and by Connect if there is none.
	ErrDisconnected = control.ErrDisconnected
	// ErrReleased is returned by a lease after its Release.
	ErrReleased = errs.ErrReleased

	// ErrInvalidCheckpoint is returned by Load for files that are broken or are no checkpoint.
	ErrInvalidCheckpoint = checkpoint.ErrInvalid
	// ErrChanged is returned when a file has been modified since Load.
	ErrChanged = nvme.ErrChanged
	// ErrOrigin is returned when the hub or object store that holds a model fails or
	// refuses. For an absent model the error also matches [io/fs.ErrNotExist], and
	// for one that changed since Load, [ErrChanged].
	ErrOrigin = remote.ErrOrigin
	// ErrDamaged is returned when published weights fail a checksum as they are
	// read. They have been removed: unload the model and publish them again.
	ErrDamaged = nvme.ErrDamaged
	// ErrCacheFull is returned when the cache folder cannot make room for weights.
	ErrCacheFull = nvme.ErrCacheFull
	// ErrCacheUnwritable is returned when the cache folder cannot be made or changed.
	ErrCacheUnwritable = nvme.ErrCacheUnwritable
	// ErrCacheVersion is returned for a key that a newer tierstore published, in a format of its own.
	ErrCacheVersion = nvme.ErrCacheVersion
	// ErrNoDevice is returned by Open for a device that is not there.
	ErrNoDevice = vram.ErrNoDevice
	// ErrDeviceLost is returned, with the first cause, once the device can do no more work; see [Store.Health].
	ErrDeviceLost = vram.ErrLost
	// ErrOutOfMemory is returned when others have taken device memory that the budget counts on.
	ErrOutOfMemory = vram.ErrOutOfMemory
)

// TooLargeError says what budget a call needs.
type TooLargeError struct {
	Tier   string // "VRAM", or "RAM" with the device none
	Budget int64  // or the client's quota, if that is what is too small
	Needed int64  // the least that works, with the present pins

	message string
}

func (e *TooLargeError) Error() string {
	if e.message == "" {
		return errs.TooLarge("a request", e.Tier, e.Budget, e.Needed, "define smaller groups").Error()
	}
	return e.message
}

func (e *TooLargeError) Unwrap() error { return ErrTooLarge }

// public gives an error from inside the type that callers know.
func public(err error) error {
	if e, ok := errors.AsType[*errs.TooLargeError](err); ok {
		return &TooLargeError{e.Tier, e.Budget, e.Needed, err.Error()}
	}
	return err
}
