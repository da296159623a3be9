package tiered

import (
	"context"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/vram"
)

// Consumer is one caller's stream and its place in the order of access.
//
// Its methods are safe for concurrent use, but the store takes it for a single
// caller when it learns an order and when it looks for deadlocks. Give each
// worker its own.
type Consumer struct {
	store    *Store
	device   backend.Backend
	port     *host.Port
	consumer backend.Consumer
}

// Consumer returns a consumer whose work runs on the given stream: a CUstream or
// cudaStream_t of the store's first device, or zero for the default stream. The stream
// must live until the consumer or the store is closed. For another device, see [Store.On].
func (s *Store) Consumer(stream vram.StreamID) *Consumer {
	device := s.on[0]
	return &Consumer{s, device, s.host.Ports[slices.Index(s.roster.Backends, device)], device.NewConsumer(stream)}
}

// resolve returns the model's placement on the consumer's device, and appends the named groups.
func (c *Consumer) resolve(m *Model, groups []int, names []string) (backend.Placement, []int, error) {
	if m == nil || m.store != c.store.core {
		return nil, nil, fmt.Errorf("%w: the model is not one of this store's", ErrArgument)
	}
	p, err := m.model.On(c.device)
	if err == nil {
		groups, err = m.model.Resolve(groups, names)
	}
	return p, groups, err
}

// Acquire leases the groups, all or none. When it returns, every byte has been
// read, and the consumer's stream waits for whatever is still being copied.
//
// If leases fill the budget it waits its turn, which comes sooner for a consumer
// that holds leases already. It returns an [ErrTooLarge] at once if the groups
// can never fit, and an [ErrBusy] if waiting would deadlock.
func (c *Consumer) Acquire(ctx context.Context, m *Model, groups ...string) (*Lease, error) {
	l, p, err := c.newLease(m, groups)
	if err != nil {
		return nil, err
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if l.lease, err = c.consumer.Acquire(ctx, p, l.groups); err != nil {
		return nil, public(err)
	}
	return l, nil
}

// TryAcquire is Acquire if that would neither wait nor fetch. Otherwise, and for
// anything that Acquire would refuse, it changes nothing and returns nil.
func (c *Consumer) TryAcquire(m *Model, groups ...string) *Lease {
	l, p, err := c.newLease(m, groups)
	if err != nil {
		return nil
	}
	if l.lease = c.consumer.TryAcquire(p, l.groups); l.lease == nil {
		return nil
	}
	return l
}

func (c *Consumer) newLease(m *Model, names []string) (l *Lease, p backend.Placement, err error) {
	l = &Lease{consumer: c, model: m}
	p, l.groups, err = c.resolve(m, l.fewGroups[:0], names)
	return l, p, err
}

// Prefetch hints that the consumer will soon acquire the groups, in this order,
// and returns at once. A steady order of layers needs no hint; experts do.
//
// What is left of a hint lapses, and its fetches are dropped, when the consumer
// acquires from a later hint, turns from this one to something else, or ignores
// it for eight acquires. A call with no groups withdraws all hints.
func (c *Consumer) Prefetch(ctx context.Context, m *Model, groups ...string) error {
	p, hinted, err := c.resolve(m, nil, groups)
	if err != nil {
		return err
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return c.consumer.Hint(ctx, p, hinted)
}

// Sync waits for all that is queued on the consumer's stream, and for the store to have counted it.
func (c *Consumer) Sync(ctx context.Context) error { return c.consumer.Sync(ctx) }

// awaitStream waits for the work queued on the consumer's stream so far.
func (c *Consumer) awaitStream(ctx context.Context) error {
	stream, done, err := c.consumer.Stream()
	if err != nil {
		return err
	}
	defer done()
	return backend.Await(ctx, stream)
}

// Close waits for the work that the consumer's leases covered, and frees what it
// holds. With leases out, it changes nothing and returns an [ErrLeased].
// Closing the store closes its consumers.
func (c *Consumer) Close() error { return c.consumer.Close() }
