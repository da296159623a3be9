package tiered

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Consumer is one caller's stream and its place in the order of access.
//
// Its methods are safe for concurrent use, but the store takes it for a single
// caller when it learns an order and when it looks for deadlocks. Give each
// worker its own.
type Consumer struct {
	store   *Store
	id      int
	client  clientID     // if it stands in for a consumer in another process
	stream  *vram.Stream // nil for the store's own consumers, which wait on the host
	lane    *pipeline.Lane
	work    sync.WaitGroup // whatever uses its streams
	closing sync.Mutex

	kept map[*group]*grant // on a connected store; guarded by link.mu

	// Guarded by Store.mu.
	cursor    *prefetch.Cursor
	leases    []*Lease
	emptied   chan struct{} // if not nil, closes when it has no lease left
	waiting   int
	compact   bool // for one grant, its blocks take the least room and not the idlest
	closed    bool
	accounted chan struct{} // closes when the latest acquire, and so every one, has been counted
}

// Consumer returns a consumer whose work runs on the given stream: a CUstream
// or cudaStream_t of the store's device, or zero for the default stream. The
// stream must live until the consumer or the store is closed.
func (s *Store) Consumer(stream vram.StreamID) *Consumer {
	return s.newConsumer(vram.Attach(s.dev, stream, s.counters), clientID{})
}

type clientID struct {
	process  string
	consumer int
}

func (s *Store) newConsumer(stream *vram.Stream, client clientID) *Consumer {
	c := &Consumer{store: s, client: client, stream: stream, lane: s.pipe.NewLane(stream)}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.closed = s.closed; !c.closed {
		s.lastConsumer++
		c.id, c.cursor = s.lastConsumer, s.policy.NewCursor(fetcher{c})
		s.consumers = append(s.consumers, c)
	}
	return c
}

// usable is called with Store.mu held.
func (c *Consumer) usable(m *Model) error {
	if err := m.usable(); err != nil {
		return err
	}
	if c.closed {
		return errConsumerClosed
	}
	return nil
}

// Prefetch hints that the consumer will soon acquire the groups, in this order,
// and returns at once. A steady order of layers needs no hint; experts do.
//
// What is left of a hint lapses, and its fetches are dropped, when the consumer
// acquires from a later hint, turns from this one to something else, or ignores
// it for eight acquires. A call with no groups withdraws all hints.
func (c *Consumer) Prefetch(ctx context.Context, m *Model, groups ...string) error {
	s := c.store
	hinted, err := m.resolve(nil, s, groups)
	if err != nil {
		return err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return s.placer.hint(ctx, c, m, hinted)
}

func (s local) hint(_ context.Context, c *Consumer, m *Model, groups []*prefetch.Group) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := c.usable(m); err != nil {
		return err
	}
	c.cursor.Hint(groups)
	s.trace.note(func(w *trace.Writer) { w.Hint(c.id, m.name, namesOf(groups)) })
	c.advance()
	return nil
}

// advance fetches ahead, unless somebody is waiting for room.
func (c *Consumer) advance() {
	if s := c.store; len(s.waiters) == 0 && s.usable() == nil && !c.closed {
		c.cursor.Advance()
	}
}

// Sync waits for all that is queued on the consumer's stream, and for the store to have counted it.
func (c *Consumer) Sync(ctx context.Context) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.work.Done()
	return c.store.placer.sync(ctx, c)
}

func (s local) sync(ctx context.Context, c *Consumer) error {
	s.mu.Lock()
	accounted := c.accounted // taken first: a later acquire may lie behind later work
	s.mu.Unlock()
	if err := c.awaitStream(ctx); err != nil || accounted == nil {
		return err
	}
	return awaitClosed(ctx, accounted)
}

// enter counts a call that uses the consumer's streams.
func (c *Consumer) enter() error {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	if c.closed {
		return errConsumerClosed
	}
	c.work.Add(1)
	return nil
}

// awaitStream waits for the work queued on the consumer's stream so far.
func (c *Consumer) awaitStream(ctx context.Context) error {
	end, err := c.stream.Fence()
	if err != nil {
		return err
	}
	return end.Wait(ctx)
}

// Close waits for the work that the consumer's leases covered, and frees what it
// holds. With leases out, it changes nothing and returns an [ErrLeased].
// Closing the store closes its consumers.
func (c *Consumer) Close() error {
	s := c.store
	c.closing.Lock()
	defer c.closing.Unlock()
	s.mu.Lock()
	err := s.leasedError("the consumer", func(l *Lease) bool { return l.consumer == c })
	if err != nil || c.closed {
		s.mu.Unlock()
		return err
	}
	c.closed = true
	c.cursor.Close()
	if c.stream != nil {
		s.trace.note(func(w *trace.Writer) { w.EndConsumer(c.id) })
	}
	s.serve()
	s.mu.Unlock()

	c.work.Wait()
	s.placer.endConsumer(c)
	if err = c.lane.Close(); c.stream != nil {
		err = errors.Join(err, c.stream.Close())
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.consumers = slices.DeleteFunc(s.consumers, func(other *Consumer) bool { return other == c })
	return err
}
