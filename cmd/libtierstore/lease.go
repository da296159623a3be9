package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"errors"
	"sync"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// lease is one handle's share of a tiered.Lease, for use on one stream.
type lease struct {
	owned
	*sharedLease
	stream vram.StreamID
	ended  bool // guarded by sharedLease.mu
}

type sharedLease struct {
	*tiered.Lease
	home vram.StreamID // the consumer's

	mu     sync.Mutex
	shares int
}

func (*lease) kind() string { return "lease" }

func (l *lease) share(stream vram.StreamID) (*lease, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return nil, tiered.ErrReleased
	}
	if err := order(l.store.Device(), l.home, stream); err != nil {
		return nil, err
	}
	l.shares++
	return &lease{owned: l.owned, sharedLease: l.sharedLease, stream: stream}, nil
}

// stillHeld is a failure to end a share, which goes on and so must keep its handle.
type stillHeld struct{ error }

func (e stillHeld) Unwrap() error { return e.error }

func (l *lease) free() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended {
		return nil
	}
	err := l.rejoin()
	if err == nil && l.shares == 1 {
		err = l.Release()
	}
	if err != nil {
		return stillHeld{err}
	}
	l.shares--
	l.ended = true
	return nil
}

// rejoin has the consumer's stream wait for this share's, since the store guards the memory by that one alone.
func (l *lease) rejoin() error {
	dev := l.store.Device()
	err := order(dev, l.stream, l.home)
	if err != nil && !errors.Is(err, vram.ErrCapturing) {
		err = dev.Sync(l.stream) // without an event, only an idle stream is safe
	}
	if errors.Is(err, tiered.ErrDeviceLost) { // the memory will have no other user
		return nil
	}
	return err
}

// order holds up later work on one stream until the work queued on the first has ended.
func order(dev vram.Device, first, then vram.StreamID) error {
	if first == then {
		return nil
	}
	event, err := dev.NewEvent(false)
	if err != nil {
		return err
	}
	if err = dev.Record(event, first); err == nil {
		err = dev.Wait(then, event)
	}
	return errors.Join(err, dev.DestroyEvent(event))
}

//export goRelease
func goRelease(h handle) C.tierstore_status { return end[*lease](h) }

//export goShare
func goShare(h handle, stream C.uintptr_t, out *handle) C.tierstore_status {
	return with(h, func(l *lease) error {
		if err := required("shared", out); err != nil {
			return err
		}
		shared, err := l.share(streamID(stream))
		if err == nil {
			*out = handles.add(shared)
		}
		return err
	})
}

//export goAddress
func goAddress(h handle, tensor *C.const_char, address *C.uintptr_t, bytes *C.int64_t) C.tierstore_status {
	return with(h, func(l *lease) error {
		if err := cmp.Or(required("tensor", tensor), required("address", address), required("bytes", bytes)); err != nil {
			return err
		}
		t, err := l.Tensor(C.GoString(tensor))
		if err == nil {
			*address, *bytes = C.uintptr_t(t.Ptr), C.int64_t(t.Bytes)
		}
		return err
	})
}

//export goAddresses
func goAddresses(h handle, first *C.uintptr_t, capacity C.size_t, count *C.size_t) C.tierstore_status {
	return with(h, func(l *lease) error {
		addresses, err := array("addresses", first, capacity)
		if err := cmp.Or(err, required("count", count)); err != nil {
			return err
		}
		*count = 0
		for t := range l.Tensors() {
			if *count < capacity {
				addresses[*count] = C.uintptr_t(t.Ptr)
			}
			*count++
		}
		return nil
	})
}

//export goLeaseInfo
func goLeaseInfo(h handle, out **C.char) C.tierstore_status {
	type part struct {
		tiered.TensorInfo
		Group string `json:"group"`
	}
	return with(h, func(l *lease) error {
		parts := []part{}
		for t := range l.Tensors() {
			parts = append(parts, part{t.TensorInfo, t.Group})
		}
		return reply(out, parts)
	})
}
