package main

// #include "bridge.h"
import "C"

import (
	"fmt"
	"maps"
	"sync"

	"github.com/tierstore/tierstore/tiered"
)

type handle = C.tierstore_handle

// object is what a handle stands for.
type object interface {
	// kind names the type, and works on a nil pointer.
	kind() string
}

// resource is an object that belongs to a store, and holds something until it is freed.
type resource interface {
	object
	owner() *store
	free() error
}

// owned is embedded in resources.
type owned struct{ store *store }

func (o owned) owner() *store { return o.store.owner() }

// table gives out handles in sequence, so that none comes twice.
type table struct {
	mu      sync.RWMutex
	last    handle
	objects map[handle]object
}

var handles = table{objects: map[handle]object{}}

func (t *table) add(o object) handle {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	t.objects[t.last] = o
	return t.last
}

func (t *table) get(h handle, kind string) (object, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	switch o, ok := t.objects[h]; {
	case ok:
		return o, nil
	case h == 0 || h > t.last:
		return nil, badArgument("%d is no %s that this library gave out", h, kind)
	}
	return nil, fmt.Errorf("the %s is %w: it, or its store, has been freed", kind, tiered.ErrClosed)
}

func (t *table) remove(h handle) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.objects, h)
}

func (t *table) removeAllOf(s *store) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.objects, func(_ handle, o object) bool {
		r, ok := o.(resource)
		return ok && r.owner() == s
	})
}

func lookUp[T object](h handle) (T, error) {
	var want T
	o, err := handles.get(h, want.kind())
	if err != nil {
		return want, err
	}
	if found, ok := o.(T); ok {
		return found, nil
	}
	return want, badArgument("handle %d is a %s, not a %s", h, o.kind(), want.kind())
}

// with runs the body of an exported function on the object behind h.
func with[T object](h handle, body func(T) error) C.tierstore_status {
	return enter(func() error {
		o, err := lookUp[T](h)
		if err != nil {
			return err
		}
		return body(o)
	})
}
