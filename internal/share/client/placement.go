package client

import (
	"context"
	"errors"
	"slices"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/stats"
)

// placement is a model that the server has too, at addresses of this process's own.
type placement struct {
	*backend.Addresses
	client   *Client
	manifest *catalog.Manifest
	id       uint64 // in the server
	name     string

	ctx    context.Context // ends when Free begins
	cancel context.CancelCauseFunc

	retired bool // guarded by Client.mu
}

// Place implements [backend.Backend].
func (c *Client) Place(ctx context.Context, m *catalog.Manifest, req backend.Request) (backend.Placement, string, error) {
	addresses, err := backend.Reserve(c.dev, m)
	if err != nil {
		return nil, "", err
	}
	p := &placement{Addresses: addresses, client: c, manifest: m}
	p.ctx, p.cancel = context.WithCancelCause(c.ctx)
	c.mu.Lock()
	c.placements = append(c.placements, p)
	c.mu.Unlock()
	var attached wire.Attached
	if err := c.call(ctx, wire.Attach, wire.AttachParams[catalog.Group]{
		LoadParams: wire.LoadParams{Path: m.Path, Name: req.Name, Priority: req.Priority},
		Digest:     m.Digest(), Alone: m.Alone, With: m.Keys, Groups: m.Defined,
	}, &attached); err != nil {
		return nil, "", errors.Join(err, p.Free(context.WithoutCancel(ctx)))
	}
	p.id = attached.Model
	return p, attached.Name, nil
}

func (p *placement) Start(name string, _ int) { p.name = name }

// usable is called with Client.mu held.
func (p *placement) usable() error {
	if err := p.client.usable(); err != nil {
		return err
	}
	if p.retired {
		return errs.Unloaded(p.name)
	}
	return nil
}

func (p *placement) check() error {
	p.client.mu.Lock()
	defer p.client.mu.Unlock()
	return p.usable()
}

func (p *placement) Retire(others func() error) error {
	p.client.mu.Lock()
	defer p.client.mu.Unlock()
	err := errs.Leased("the model "+errs.Quote(p.name), p.client.describe(func(l *lease) bool { return l.placement == p }))
	if err == nil {
		err = others()
	}
	p.retired = err == nil
	return err
}

func (p *placement) Free(ctx context.Context) (err error) {
	c := p.client
	p.cancel(errs.Unloaded(p.name))
	if err := c.giveUp(ctx, func(g *grant) bool { return g.placement == p }); err != nil {
		return err
	}
	if c.reportHits(); p.id != 0 {
		c.notify(wire.Detach, p.id)
	}
	c.mapping.Lock()
	for _, b := range p.Blocks {
		err = errors.Join(err, c.borrower.Unbind(b))
	}
	if c.mapping.Unlock(); err == nil {
		err = p.Unreserve()
	}
	if err == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.placements = slices.DeleteFunc(c.placements, func(other *placement) bool { return other == p })
	}
	return err
}

// forward has the server do what changes where the model's weights are.
func (p *placement) forward(ctx context.Context, method string, params any) error {
	if err := p.check(); err != nil {
		return err
	}
	return p.client.settled(ctx, method, params)
}

// tell is forward for a change that moves nothing, and so waits for nothing.
func (p *placement) tell(method string, params any) error {
	if err := p.check(); err != nil {
		return err
	}
	return p.client.ask(context.Background(), method, params, nil)
}

// settled first reports the releases under way, which the caller takes for done.
func (c *Client) settled(ctx context.Context, method string, params any) error {
	if err := c.awaitReleases(ctx, nil, 0); err != nil {
		return err
	}
	return c.call(ctx, method, params, nil)
}

func (p *placement) target(groups []int) wire.Target {
	return wire.Target{Attached: p.id, Groups: p.manifest.Names(groups)}
}

func (p *placement) Pin(ctx context.Context, groups []int) (undo func(), err error) {
	return func() {}, p.forward(ctx, wire.Pin, p.target(groups)) // a client has no second device to fail
}

func (p *placement) Unpin(groups []int) error { return p.tell(wire.Unpin, p.target(groups)) }

func (p *placement) Sleep(ctx context.Context, to stats.Tier) error {
	return p.forward(ctx, wire.Sleep, wire.SleepParams{Attached: p.id, To: to})
}

func (p *placement) Wake(ctx context.Context, groups []int) error {
	if len(groups) > 0 {
		return p.forward(ctx, wire.Warm, p.target(groups))
	}
	return p.forward(ctx, wire.Wake, p.target(nil))
}

func (p *placement) SetPriority(priority int) error {
	return p.tell(wire.Priority, wire.PriorityParams{Model: p.id, Priority: priority})
}

func (p *placement) Pack(ctx context.Context, _ func(int64)) error {
	return p.forward(ctx, wire.Pack, p.id)
}
