package engine

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Consumer is one caller's stream and its place in the order of access.
type Consumer struct {
	engine  *Engine
	id      int
	name    string       // for an operator
	account *Account     // if it stands in for a consumer in another process
	quota   *quota       // the account's, if that has one
	stream  *vram.Stream // nil for the engine's own consumers, which wait on the host
	lane    *pipeline.Lane
	firm    bool           // it is a reservation's, and releases only when told to
	work    sync.WaitGroup // whatever uses its streams
	closing sync.Mutex
	blanks  blankLeases

	// Guarded by Engine.mu.
	cursor    *prefetch.Cursor
	leases    []*Lease
	emptied   chan struct{} // if not nil, closes when it has no lease left
	waiting   int           // for room on the device
	compact   bool          // for one grant, its blocks take the least room and not the idlest
	closed    bool
	accounted chan struct{} // closes when the latest acquire, and so every one, has been counted
}

// NewConsumer implements [backend.Backend].
func (e *Engine) NewConsumer(stream vram.StreamID) backend.Consumer {
	return e.enlist(&Consumer{stream: vram.Attach(e.dev, stream, e.counters)})
}

// enlist completes a consumer.
func (e *Engine) enlist(c *Consumer) *Consumer {
	c.engine, c.lane = e, e.port.NewLane(c.stream)
	e.mu.Lock()
	defer e.mu.Unlock()
	if c.closed = e.closed; c.closed {
		return c
	}
	e.lastConsumer++
	if c.id = e.lastConsumer; c.name == "" {
		c.name = "consumer " + strconv.Itoa(c.id)
	}
	if c.quota != nil {
		c.cursor = e.policy.NewCursor(boundedFetcher{fetcher{c}})
	} else {
		c.cursor = e.policy.NewCursor(fetcher{c})
	}
	e.consumers = append(e.consumers, c)
	return c
}

// usable is called with Engine.mu held.
func (c *Consumer) usable(p *Placement) error {
	if err := p.usable(); err != nil {
		return err
	}
	if c.closed {
		return errs.ErrConsumerClosed
	}
	return nil
}

// Hint implements [backend.Consumer].
func (c *Consumer) Hint(_ context.Context, placement backend.Placement, groups []int) error {
	e, p := c.engine, placement.(*Placement)
	hinted := p.appendGroups(nil, groups)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := c.usable(p); err != nil {
		return err
	}
	if !(&Lease{groups: hinted}).resident() {
		e.oustAll(nil)
	}
	c.cursor.Hint(hinted)
	e.trace.note(func(w *trace.Writer) { w.Hint(c.id, p.name, p.manifest.Names(groups)) })
	c.advance()
	return nil
}

// Cycle returns the order in which the consumer has been seen to take a model's dense groups, or else nil.
func (c *Consumer) Cycle(p *Placement) (groups []int) {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	if c.closed {
		return nil
	}
	for _, each := range c.cursor.Cycle() {
		if g := each.Ref.(*group); g.index < len(p.groups) && g == &p.groups[g.index] {
			groups = append(groups, g.index)
		}
	}
	return groups
}

// advance fetches ahead, unless somebody is waiting for room.
func (c *Consumer) advance() {
	if e := c.engine; e.line.empty() && e.usable() == nil && !c.closed {
		c.cursor.Advance()
	}
}

// Sync implements [backend.Consumer].
func (c *Consumer) Sync(ctx context.Context) error {
	stream, done, err := c.Stream()
	if err != nil {
		return err
	}
	defer done()
	c.engine.mu.Lock()
	accounted := c.accounted // taken first: a later acquire may lie behind later work
	c.engine.mu.Unlock()
	if err := backend.Await(ctx, stream); err != nil || accounted == nil {
		return err
	}
	return await.Closed(ctx, accounted)
}

// Stream implements [backend.Consumer].
func (c *Consumer) Stream() (_ *vram.Stream, done func(), _ error) {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	if c.closed {
		return nil, nil, errs.ErrConsumerClosed
	}
	c.work.Add(1)
	return c.stream, c.work.Done, nil
}

// Close implements [backend.Consumer].
func (c *Consumer) Close() error {
	e := c.engine
	c.closing.Lock()
	defer c.closing.Unlock()
	e.mu.Lock()
	err := errs.Leased("the consumer", describe(c.leases))
	if err != nil || c.closed {
		e.mu.Unlock()
		return err
	}
	c.closed = true
	c.cursor.Close()
	if c.stream != nil {
		e.trace.note(func(w *trace.Writer) { w.EndConsumer(c.id) })
	}
	e.serve()
	e.mu.Unlock()

	c.work.Wait()
	if err = c.lane.Close(); c.stream != nil {
		err = errors.Join(err, c.stream.Close())
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	e.consumers = slices.DeleteFunc(e.consumers, func(other *Consumer) bool { return other == c })
	return err
}
