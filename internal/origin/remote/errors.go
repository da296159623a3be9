package remote

import (
	"errors"
	"strings"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/nvme"
)

// isMiss reports whether err says that the cache folder has no good copy of an entry.
func isMiss(err error) bool {
	return errors.Is(err, nvme.ErrNoEntry) || errors.Is(err, nvme.ErrDamaged)
}

// isUncacheable reports whether err says that the cache folder cannot take an entry.
func isUncacheable(err error) bool {
	return errors.Is(err, nvme.ErrCacheFull) || errors.Is(err, nvme.ErrCacheUnwritable) || errors.Is(err, nvme.ErrCacheVersion)
}

// ErrOrigin is matched by every failure of an origin.
var ErrOrigin = errors.New("the model's origin failed")

// failure is an origin's error about a model or file.
type failure struct {
	subject string
	err     error
}

func (f failure) Error() string {
	return text.Safe(strings.TrimPrefix(f.subject+": "+f.err.Error(), ": "))
}

func (f failure) Unwrap() error { return f.err }

func (f failure) Is(target error) bool {
	return target == ErrOrigin || target == nvme.ErrChanged && errors.Is(f.err, origin.ErrChanged)
}
