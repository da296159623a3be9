package ramcache

import (
	"context"
	"errors"
	"fmt"
)

var errClosed = errors.New("the RAM cache is closed")

// waiter is a call of Scratch that found no room.
type waiter struct {
	entry  *Entry
	queued node[waiter]
	done   chan error // receives once, when the waiter leaves the queue
}

// Scratch returns a staging buffer, which has no key. It evicts as Take does,
// but waits for references to go, first come first served. It fails at once if
// size can never fit the budget.
func (c *Cache) Scratch(ctx context.Context, size int64) (*Entry, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	e := &Entry{cache: c, size: size, cost: Cost(size), scratch: true}
	w, err := c.allocateOrQueue(e)
	if w != nil {
		select {
		case err = <-w.done:
		case <-ctx.Done():
			err = c.withdraw(w, context.Cause(ctx))
		}
	}
	if err != nil {
		return nil, err
	}
	return e, nil
}

// ScratchRoom returns what referenced entries leave of the budget for staging buffers.
func (c *Cache) ScratchRoom() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ram.Free() + c.idleBytes + c.ram.Reserved.Load()
}

func (c *Cache) allocateOrQueue(e *Entry) (*waiter, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return nil, errClosed
	case e.size < 0:
		return nil, fmt.Errorf("a staging buffer cannot have %d bytes", e.size)
	case e.cost > c.ram.Budget():
		return nil, c.oversized(e)
	case c.available(e.size):
		return nil, c.allocate(e)
	}
	w := &waiter{entry: e, done: make(chan error, 1)}
	c.waiters.push(&w.queued, w)
	return w, nil
}

// withdraw ends w's wait with cause, unless it has just been answered.
func (c *Cache) withdraw(w *waiter, cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(w.done) == 0 {
		c.answer(w, cause)
		c.serveWaiters()
	}
	return <-w.done
}

func (c *Cache) answer(w *waiter, err error) {
	c.waiters.remove(&w.queued)
	w.done <- err
}

func (c *Cache) serveWaiters() {
	for w := c.waiters.oldest(); w != nil && w.entry.cost <= c.room(); w = c.waiters.oldest() {
		c.answer(w, c.allocate(w.entry))
	}
}

// failOversized answers the waiters that a new budget can never serve.
func (c *Cache) failOversized() {
	for n := c.waiters.front; n != nil; {
		w := n.value
		n = n.next
		if w.entry.cost > c.ram.Budget() {
			c.answer(w, c.oversized(w.entry))
		}
	}
}

func (c *Cache) oversized(e *Entry) error {
	return fmt.Errorf("a staging buffer does not fit the RAM budget of %d bytes: raise the budget to at least %d",
		c.ram.Budget(), e.cost)
}
