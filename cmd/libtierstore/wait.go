package main

// #include "bridge.h"
import "C"

import (
	"context"
	"math"
	"time"
)

// pending is a call that runs on a goroutine, so that its caller can leave and come back.
type pending struct {
	cancel context.CancelFunc
	done   chan struct{}
	err    error
}

func (*pending) kind() string { return "pending call" }

func unlimited(wait *C.tierstore_wait) bool { return wait == nil || wait.timeout_ms < 0 }

// run does a call's work, for as long as the caller is willing to wait.
func run(wait *C.tierstore_wait, work func(context.Context) error) error {
	if unlimited(wait) {
		return work(context.Background())
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &pending{cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		defer cancel()
		p.err = contain(func() error { return work(ctx) })
	}()
	if p.endsWithin(wait.timeout_ms) {
		return p.err
	}
	wait.pending = handles.add(p)
	return errWaiting
}

func (p *pending) endsWithin(ms C.int64_t) bool {
	var expired <-chan time.Time
	if ms >= 0 && ms < C.int64_t(math.MaxInt64/time.Millisecond) {
		expired = time.After(time.Duration(ms) * time.Millisecond)
	}
	select {
	case <-p.done:
		return true
	case <-expired:
		return false
	}
}

//export goResume
func goResume(h handle, timeoutMS C.int64_t) C.tierstore_status {
	return with(h, func(p *pending) error {
		if !p.endsWithin(timeoutMS) {
			return errWaiting
		}
		handles.remove(h)
		return p.err
	})
}

//export goCancel
func goCancel(h handle) C.tierstore_status {
	return with(h, func(p *pending) error {
		p.cancel()
		<-p.done
		handles.remove(h)
		return p.err
	})
}
