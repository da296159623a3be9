package tiered

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/vram"
)

// Test for these with [errors.Is]. The message around each gives the cause and the remedy.
var (
	// ErrClosed is returned by a store, consumer or draft that was closed, or a model that was unloaded.
	ErrClosed = errors.New("closed")
	// ErrNotFound is returned for a group or tensor name that the model or lease
	// lacks, and for a key whose weights must be published again.
	ErrNotFound = errors.New("not found")
	// ErrArgument is returned for options, names or slices that cannot be right.
	ErrArgument = errors.New("invalid argument")
	// ErrTooLarge is returned, in a [*TooLargeError], by an acquire or pin
	// that can never fit, and for a budget that the pins do not fit.
	ErrTooLarge = errors.New("too large for the budget")
	// ErrBusy is returned to a consumer that holds leases, when only waiting
	// consumers could make room for more. It should release some and try again.
	// [Store.Record] returns it while another trace is being recorded.
	ErrBusy = errors.New("busy")
	// ErrLeased is returned by a call that outstanding leases keep from finishing. It names them.
	ErrLeased = errors.New("still leased")
	// ErrDisconnected is returned by a connected store whose server has gone, and by Connect if there is none.
	ErrDisconnected = control.ErrDisconnected
	// ErrReleased is returned by a lease after its Release.
	ErrReleased = errors.New("the lease was released")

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
	Budget int64
	Needed int64 // the least budget that works, with the present pins

	what    string
	pinned  bool
	message string // a server's
}

func (e *TooLargeError) Error() string {
	if e.message != "" {
		return e.message
	}
	remedy := "define smaller groups"
	if e.pinned {
		remedy = "unpin other groups"
	}
	return fmt.Sprintf("%s can never fit the %s budget of %s: the least budget that works is %s (%d bytes); raise it, or %s",
		e.what, e.Tier, size.Format(e.Budget), size.FormatUp(e.Needed), e.Needed, remedy)
}

func (e *TooLargeError) Unwrap() error { return ErrTooLarge }

var (
	errStoreClosed    = fmt.Errorf("the store is %w", ErrClosed)
	errConsumerClosed = fmt.Errorf("the consumer is %w", ErrClosed)
)

// leasedError names the outstanding leases that match, if there are any.
func (s *Store) leasedError(what string, matches func(*Lease) bool) error {
	var out []*Lease
	for _, c := range s.consumers {
		for _, l := range c.leases {
			if matches(l) {
				out = append(out, l)
			}
		}
	}
	if len(out) == 0 {
		return nil
	}
	return fmt.Errorf("%s is %w: %s; release them and try again", what, ErrLeased, describe(out))
}

func describe(leases []*Lease) string {
	names := make([]string, len(leases))
	for i, l := range leases {
		names[i] = fmt.Sprintf("%s (%s)", l, l.consumer.holder())
	}
	return summarize(names)
}

func quote(name string) string { return `"` + text.Safe(name) + `"` }

// summarize joins the first few of many names.
func summarize(names []string) string {
	const most = 6
	if len(names) > most {
		names = append(slices.Clip(names[:most]), fmt.Sprintf("and %d more", len(names)-most))
	}
	return strings.Join(names, ", ")
}
