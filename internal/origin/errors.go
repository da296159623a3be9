package origin

import (
	"errors"
	"io/fs"
	"time"
)

var (
	// ErrURL is for a URL, or a setting, that names no origin.
	ErrURL = errors.New("bad model URL")
	// ErrChanged is for an object that is no longer the version that was pinned.
	ErrChanged = errors.New("the model changed at its origin")
	// ErrDenied is for credentials that are missing, wrong or not enough.
	ErrDenied = errors.New("access denied")
	// ErrAbsent is for a model, revision, bucket or file that is not there. It matches [fs.ErrNotExist].
	ErrAbsent error = absent{}
	// ErrUnreachable is for an origin that is down or must not be asked. It is not tried again.
	ErrUnreachable = errors.New("the origin cannot be reached")
)

type absent struct{}

func (absent) Error() string        { return "not found" }
func (absent) Is(target error) bool { return target == fs.ErrNotExist }

// Transient is a failure that is worth another try, after at least After.
type Transient struct {
	Err   error
	After time.Duration
}

func (t Transient) Error() string { return t.Err.Error() }
func (t Transient) Unwrap() error { return t.Err }
