package main

// #include "bridge.h"
import "C"

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// premature reports whether freeing something failed only for now.
func premature(err error) bool {
	_, held := errors.AsType[stillHeld](err)
	return held || errors.Is(err, tiered.ErrLeased) || errors.Is(err, vram.ErrCapturing)
}

func end[T resource](h handle) C.tierstore_status {
	return with(h, func(r T) error { return finish(h, r) })
}

// finish frees a resource and its handle, unless it is too early for that.
// What was dropped may be in its way, or may be waiting for it.
func finish(h handle, r resource) error {
	r.owner().dropped.retry()
	err := r.free()
	if !premature(err) {
		handles.remove(h)
		r.owner().dropped.retry()
	}
	return err
}

//export goDrop
func goDrop(h handle) C.tierstore_status {
	return enter(func() error {
		o, err := handles.get(h, "handle")
		if err != nil {
			return err
		}
		r, ok := o.(resource)
		if !ok {
			return badArgument("a %s cannot be dropped; cancel it", o.kind())
		}
		handles.remove(h)
		if err = r.free(); premature(err) {
			r.owner().dropped.add(r)
			err = nil
		}
		r.owner().dropped.retry()
		return err
	})
}

// leftovers are resources that have lost their handles and could not be freed yet.
type leftovers struct {
	some atomic.Bool // spares the usual call the lock

	mu        sync.Mutex
	resources []resource
}

func (l *leftovers) add(r resource) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.resources = append(l.resources, r)
	l.some.Store(true)
}

// retry frees what it can. Each success may clear the way for another.
func (l *leftovers) retry() {
	if !l.some.Load() {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for before := -1; len(l.resources) != before; {
		before = len(l.resources)
		var kept []resource
		for _, r := range l.resources {
			if premature(r.free()) {
				kept = append(kept, r)
			}
		}
		l.resources = kept
	}
	l.some.Store(len(l.resources) > 0)
}
