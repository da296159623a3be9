package origin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"time"

	"github.com/tierstore/tierstore/stats"
)

const (
	// TimeoutVariable names the setting for how long an origin may send nothing.
	TimeoutVariable = "TIERSTORE_ORIGIN_TIMEOUT"
	defaultTimeout  = 20 * time.Second

	maxTries    = 8               // in a row without a new byte
	longestWait = 5 * time.Minute // that an origin may ask for: the hub's rate window
	copyBytes   = 256 << 10
)

var copyBuffers = sync.Pool{New: func() any { return new([copyBytes]byte) }}

// Retrier makes an origin's single attempts into whole results, and counts them.
type Retrier struct {
	origin   Origin
	counters *stats.Counters
	timeout  time.Duration
}

// NewRetrier takes its timeout from the environment.
func NewRetrier(o Origin, c *stats.Counters) (*Retrier, error) {
	r := &Retrier{o, c, defaultTimeout}
	if text := os.Getenv(TimeoutVariable); text != "" {
		var err error
		if r.timeout, err = time.ParseDuration(text); err != nil || r.timeout < time.Millisecond || r.timeout > time.Hour {
			return nil, fmt.Errorf("%w: %s is %.40q; give a time from 1ms to 1h, such as 20s", ErrURL, TimeoutVariable, text)
		}
	}
	return r, nil
}

// List lists the origin. In a hurry it soon calls the origin unreachable.
func (r *Retrier) List(ctx context.Context, hurry bool) (objects []Object, file string, err error) {
	limits := patience{tries: maxTries, silence: 3 * r.timeout, wait: longestWait}
	if hurry {
		limits = patience{tries: 2, silence: r.timeout / 8, wait: r.timeout / 8}
	}
	err = r.retry(ctx, limits, func(ctx context.Context, _ func()) (err error) {
		objects, file, err = r.origin.List(ctx)
		return err
	})
	return objects, file, err
}

// Copy writes [off, off+n) of an object to w. A broken transfer resumes where it stopped.
func (r *Retrier) Copy(ctx context.Context, w io.Writer, o Object, off, n int64) error {
	buf := copyBuffers.Get().(*[copyBytes]byte)
	defer copyBuffers.Put(buf)
	var writeErr error // not the origin's
	err := r.retry(ctx, patience{maxTries, r.timeout, longestWait}, func(ctx context.Context, progress func()) error {
		body, err := r.origin.Get(ctx, o, off, n)
		if err != nil {
			return err
		}
		defer body.Close()
		for n > 0 {
			got, err := io.ReadFull(watchedReader{body, progress}, buf[:min(n, copyBytes)])
			r.counters.OriginBytes.Add(int64(got))
			if _, writeErr = w.Write(buf[:got]); writeErr != nil {
				return nil
			}
			if off, n = off+int64(got), n-int64(got); err != nil {
				return Transient{Err: fmt.Errorf("a transfer broke off %d bytes early: %s", n, err.Error())}
			}
		}
		return nil
	})
	return errors.Join(err, writeErr)
}

type watchedReader struct {
	io.Reader
	progress func()
}

func (w watchedReader) Read(p []byte) (int, error) {
	n, err := w.Reader.Read(p)
	if n > 0 {
		w.progress()
	}
	return n, err
}

// patience is how much of an origin's failure to put up with.
type patience struct {
	tries         int
	silence, wait time.Duration
}

// attempt calls progress whenever it gets somewhere.
type attempt func(ctx context.Context, progress func()) error

func (r *Retrier) retry(ctx context.Context, limits patience, try attempt) error {
	for failures := 1; ; failures++ {
		advanced, err := r.once(ctx, limits.silence, try)
		if advanced {
			failures = 1
		}
		transient, again := errors.AsType[Transient](err)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case !again:
		case transient.After > limits.wait:
			err = fmt.Errorf("%w: %w; it asks for a wait of %s, so try again then", ErrUnreachable, err, transient.After.Round(time.Second))
		case failures == limits.tries:
			err = fmt.Errorf("%w after %d tries: %w; check the network and the endpoint, or try again later", ErrUnreachable, failures, err)
		default:
			select {
			case <-time.After(transient.After + r.backoff(failures)):
				r.counters.OriginRetries.Inc()
				continue
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		r.counters.OriginErrors.Inc()
		return err
	}
}

// backoff doubles from a 200th of the timeout. Half of it is random, so that nodes fall out of step.
func (r *Retrier) backoff(failures int) time.Duration {
	half := (r.timeout / 800) << failures
	return half + rand.N(half)
}

// once ends an attempt that has been silent for too long.
func (r *Retrier) once(ctx context.Context, silence time.Duration, try attempt) (advanced bool, err error) {
	r.counters.OriginRequests.Inc()
	r.counters.OriginTime.Begin()
	defer r.counters.OriginTime.End()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	watchdog := time.AfterFunc(silence, cancel)
	defer watchdog.Stop()
	err = try(ctx, func() {
		advanced = true
		watchdog.Reset(silence)
	})
	if err != nil && ctx.Err() != nil {
		err = Transient{Err: fmt.Errorf("nothing came for %s", silence)}
	}
	return advanced, err
}
