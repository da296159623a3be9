package vram

import (
	"errors"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/cuda"
)

// anchorLife is how far events may be from the anchor: 24 bits of 8 s are half a microsecond.
const anchorLife = 8 * time.Second

// eventClock puts events on one time line. The driver gives only the distance
// between two, as a float32, so the clock measures from an anchor event and
// moves the anchor up before precision is lost.
type eventClock struct {
	ctx *cuda.Context

	mu            sync.Mutex
	stream        uintptr
	anchor, spare uintptr
	anchorAt      time.Duration
	anchored      bool
}

func (c *eventClock) time(event uintptr) (time.Duration, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.anchored {
		if since, err := c.ctx.Elapsed(c.anchor, event); err != nil || since < anchorLife {
			return c.anchorAt + since, err
		}
	}
	if err := c.moveAnchor(); err != nil {
		return 0, err
	}
	since, err := c.ctx.Elapsed(c.anchor, event)
	return c.anchorAt + since, err
}

func (c *eventClock) moveAnchor() (err error) {
	if c.stream == 0 {
		if c.stream, err = c.ctx.NewStream(); err != nil {
			return err
		}
	}
	if c.spare == 0 {
		if c.spare, err = c.ctx.NewEvent(true); err != nil {
			return err
		}
	}
	if err := c.ctx.Record(c.spare, c.stream); err != nil {
		return err
	}
	// Streams can share a hardware queue, so even this idle one may be held up.
	if fired, err := c.ctx.Await(c.spare, time.Millisecond); !fired {
		return errors.Join(errors.New("the device's clock did not answer"), err)
	}
	if c.anchored {
		moved, err := c.ctx.Elapsed(c.anchor, c.spare)
		if err != nil {
			return err
		}
		c.anchorAt += moved
	}
	c.anchor, c.spare, c.anchored = c.spare, c.anchor, true
	return nil
}

func (c *eventClock) close() (err error) {
	for _, event := range []uintptr{c.anchor, c.spare} {
		if event != 0 {
			err = errors.Join(err, c.ctx.DestroyEvent(event))
		}
	}
	if c.stream != 0 {
		err = errors.Join(err, c.ctx.DestroyStream(c.stream))
	}
	return err
}
