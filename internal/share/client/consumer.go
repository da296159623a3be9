package client

import (
	"context"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// consumer has a stand-in in the server.
type consumer struct {
	client  *Client
	id      int
	stream  *vram.Stream
	work    sync.WaitGroup // whatever uses its stream
	closing sync.Mutex

	// Guarded by Client.mu.
	leases map[*lease]struct{}
	kept   map[group]*grant
	closed bool
}

type group struct {
	*placement
	index int
}

// NewConsumer implements [backend.Backend].
func (c *Client) NewConsumer(stream vram.StreamID) backend.Consumer {
	each := &consumer{client: c, stream: vram.Attach(c.dev, stream, c.Counters), leases: map[*lease]struct{}{}, kept: map[group]*grant{}}
	c.mu.Lock()
	defer c.mu.Unlock()
	if each.closed = c.shut; !each.closed {
		c.lastConsumer++
		each.id, c.consumers = c.lastConsumer, append(c.consumers, each)
	}
	return each
}

// usable is called with Client.mu held, as is keeps.
func (c *consumer) usable(p *placement) error {
	if err := p.usable(); err != nil {
		return err
	}
	if c.closed {
		return errs.ErrConsumerClosed
	}
	return nil
}

func (c *consumer) keeps(p *placement, groups []int) bool {
	return !slices.ContainsFunc(groups, func(g int) bool { return c.kept[group{p, g}] == nil })
}

func (c *consumer) Hint(ctx context.Context, on backend.Placement, groups []int) error {
	p := on.(*placement)
	c.client.mu.Lock()
	err, needless := c.usable(p), len(groups) > 0 && c.keeps(p, groups)
	if c.client.mu.Unlock(); err != nil || needless {
		return err
	}
	return c.client.ask(ctx, wire.Hint, wire.Use{Consumer: c.id, Model: p.id, Groups: groups}, nil)
}

func (c *consumer) Sync(ctx context.Context) error {
	stream, done, err := c.Stream()
	if err != nil {
		return err
	}
	defer done()
	if err := backend.Await(ctx, stream); err != nil {
		return err
	}
	return c.client.awaitReleases(ctx, c, 0)
}

func (c *consumer) Stream() (_ *vram.Stream, done func(), _ error) {
	c.client.mu.Lock()
	defer c.client.mu.Unlock()
	if c.closed {
		return nil, nil, errs.ErrConsumerClosed
	}
	c.work.Add(1)
	return c.stream, c.work.Done, nil
}

func (c *consumer) Close() error {
	client := c.client
	c.closing.Lock()
	defer c.closing.Unlock()
	client.mu.Lock()
	err := errs.Leased("the consumer", client.describe(func(l *lease) bool { return l.consumer == c }))
	if err != nil || c.closed {
		client.mu.Unlock()
		return err
	}
	c.closed = true
	client.mu.Unlock()

	c.work.Wait()
	_ = client.giveUp(context.Background(), func(g *grant) bool { return g.consumer == c }) // fails only with its context
	client.notify(wire.EndConsumer, c.id)
	err = c.stream.Close()

	client.mu.Lock()
	defer client.mu.Unlock()
	client.consumers = slices.DeleteFunc(client.consumers, func(other *consumer) bool { return other == c })
	return err
}
