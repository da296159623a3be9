package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
)

// An acquire with a time limit needs a goroutine, and the two thread switches cost
// many times what a resident acquire does. So it is first tried on the caller's thread,
// and given up the moment it would wait. The store counts that as a cancelled
// acquire, so it is only tried after this many in a row that moved nothing.
const residentStreak = 32

//export goAcquire
func goAcquire(h, modelHandle handle, groups *C.const_string, count C.size_t, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(c *consumer) error {
		m, modelErr := lookUp[*model](modelHandle)
		names, namesErr := groupNames(groups, count)
		if err := cmp.Or(modelErr, namesErr, required("lease", out)); err != nil {
			return err
		}
		c.store.dropped.retry()
		if !unlimited(wait) && c.streak.Load() >= residentStreak {
			if err := c.acquire(&impatient{Context: context.Background()}, m, names, out); !errors.Is(err, context.Canceled) {
				return err
			}
			c.streak.Store(0)
		}
		return run(wait, func(ctx context.Context) error { return c.acquire(ctx, m, names, out) })
	})
}

func (c *consumer) acquire(ctx context.Context, m *model, groups []string, out *handle) error {
	l, err := c.Acquire(ctx, m.Model, groups...)
	if err != nil {
		return err
	}
	if uploaded, read := l.Moved(); uploaded+read == 0 {
		c.streak.Add(1)
	} else {
		c.streak.Store(0)
	}
	*out = handles.add(&lease{owned: c.owned, sharedLease: &sharedLease{Lease: l, home: c.stream, shares: 1}, stream: c.stream})
	return nil
}

// impatient is a context that is cancelled as soon as somebody waits on it.
type impatient struct {
	context.Context
	waitedOn atomic.Bool
}

var alreadyDone = func() chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

func (c *impatient) Done() <-chan struct{} {
	c.waitedOn.Store(true)
	return alreadyDone
}

func (c *impatient) Err() error {
	if c.waitedOn.Load() {
		return context.Canceled
	}
	return nil
}
