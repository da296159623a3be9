package pack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/nvme"
)

// PackOptions shape a call of Pack. The zero value works. Its functions are called from several goroutines.
type PackOptions struct { //nolint:revive // named for the method, not the package
	// Workers is how many goroutines encode, with 2 MiB each. The default is one a core.
	Workers int
	// Progress is told of the missing raw bytes as they are done, by this process or another.
	Progress func(rawBytes int64)
	// Pause is called before each read, and may block. An error ends the packing.
	Pause func(context.Context) error
}

func (o PackOptions) withDefaults() PackOptions {
	if o.Workers <= 0 {
		o.Workers = runtime.GOMAXPROCS(0)
	}
	if o.Progress == nil {
		o.Progress = func(int64) {}
	}
	if o.Pause == nil {
		o.Pause = func(context.Context) error { return nil }
	}
	return o
}

// glance is how long a segment that another is packing is waited for, while there may be others to do.
const glance = 10 * time.Millisecond

// Pack packs the segments that are missing. It stops at the first failure, and keeps those that it finished.
func (s *Set) Pack(ctx context.Context, opts PackOptions) (Report, error) {
	err := s.pack(ctx, opts.withDefaults())
	r := s.Report()
	if errors.Is(err, nvme.ErrCacheFull) {
		err = fmt.Errorf("%s is left to pack, which takes about %s more: %w",
			size.Format(r.MissingBytes), size.Format(s.missingEstimate()), err)
	}
	return r, err
}

func (s *Set) pack(ctx context.Context, opts PackOptions) error {
	missing := s.missing()
	s.findAll(ctx, missing) // making room must not evict what others have packed since Open

	var taken []*segment
	for _, seg := range missing {
		switch unlock, err := s.tryLock(ctx, seg); {
		case errors.Is(err, errTaken):
			taken = append(taken, seg)
		case err != nil:
			return err
		default:
			err = s.complete(ctx, seg, opts)
			if unlock(); err != nil {
				return err
			}
		}
	}

	for _, seg := range taken {
		unlock, err := s.cache.Claim(ctx, kind, seg.key) // their packer may be paused for good
		if err != nil {
			return err
		}
		err = s.complete(ctx, seg, opts) // two writers of a key waste work, but do no harm
		if unlock(); err != nil {
			return err
		}
	}
	return nil
}

var errTaken = errors.New("another is packing the segment")

// tryLock claims the making of seg, if it is missing. unlock can be called also after an error.
func (s *Set) tryLock(ctx context.Context, seg *segment) (unlock func(), err error) {
	if seg.held.Load() == nil {
		waiting, cancel := context.WithTimeoutCause(ctx, glance, errTaken)
		defer cancel()
		if unlock, err = s.cache.Lock(waiting, kind, seg.key); err == nil {
			return unlock, nil
		}
	}
	return func() {}, cmp.Or(context.Cause(ctx), err)
}

// complete writes seg, unless another has.
func (s *Set) complete(ctx context.Context, seg *segment, opts PackOptions) error {
	if s.find(ctx, seg) {
		opts.Progress(seg.bytes)
		return nil
	}
	entry, err := seg.write(ctx, s.cache, s.files[seg.file], opts)
	if err != nil {
		return err
	}
	h, err := seg.hold(entry)
	if err != nil {
		return err
	}
	return s.keep(seg, h)
}
