package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	"github.com/tierstore/tierstore/tiered"
)

//export goAcquire
func goAcquire(h, modelHandle handle, groups *C.const_string, count C.size_t, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(c *consumer) error {
		m, modelErr := lookUp[*model](modelHandle)
		names, namesErr := groupNames(groups, count)
		if err := cmp.Or(modelErr, namesErr, required("lease", out)); err != nil {
			return err
		}
		c.store.dropped.retry()
		// A time limit needs a goroutine, and two thread switches cost many times what a resident acquire does.
		if l := c.TryAcquire(m.Model, names...); l != nil {
			*out = c.lend(l)
			return nil
		}
		return run(wait, func(ctx context.Context) error {
			l, err := c.Acquire(ctx, m.Model, names...)
			if err == nil {
				*out = c.lend(l)
			}
			return err
		})
	})
}

func (c *consumer) lend(l *tiered.Lease) handle {
	return handles.add(&lease{owned: c.owned, sharedLease: &sharedLease{Lease: l, home: c.stream, shares: 1}, stream: c.stream})
}
