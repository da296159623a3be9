// Package client is the backend of a connected store. A server decides where
// the weights live, and this process maps the memory that it is leased.
package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/nofork"
	"github.com/tierstore/tierstore/internal/share"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// leavePatience is how long Close waits for a server that may be stopped.
const leavePatience = time.Second

// Client is the [backend.Backend] of one of a server's devices.
type Client struct {
	Lender   wire.Lender
	Counters *stats.Counters // of this process's own copies

	socket   string
	name     string
	conn     *control.Client
	lifeline *os.File // the server keeps our memory for as long as this is open
	dev      vram.Device

	ctx     context.Context // ends when the device is lost, or at Shut
	cancel  context.CancelCauseFunc
	calls   sync.WaitGroup // acquires that need the server
	recalls sync.WaitGroup // being answered

	mapping  sync.Mutex
	borrower *vram.Borrower // guarded by mapping; nil until the device is open

	mu           sync.Mutex // guards the rest
	shut, closed bool
	placements   []*placement
	consumers    []*consumer
	lastConsumer int
	grants       map[uint64]*grant
	ending       []*grant // in the order that their uses ended
	lastGrant    uint64
	keptRecalls  uint64           // so far
	hits         map[uint64]int64 // by model, not yet reported
	stopHits     func() bool
	lastStats    stats.Snapshot
	stopTrace    func() error
}

// Dial borrows a device of the server at socket, as this process names it. With no name it takes the server's first.
// openLike opens that device here. It stays the caller's to close.
func Dial(ctx context.Context, socket, device string, openLike func(vram.Info) (vram.Device, error)) (*Client, error) {
	wanted, err := wish(device)
	if err != nil {
		return nil, err
	}
	c := &Client{socket: socket, Counters: stats.New(nil), grants: map[uint64]*grant{}, hits: map[uint64]int64{}}
	dialer := control.Dialer{Versions: wire.Versions, Codes: share.Codes, Notices: map[string]func(*control.Message){wire.Recall: c.onRecall}}
	if c.conn, err = dialer.Dial(ctx, socket); errors.Is(err, control.ErrNoServer) {
		return nil, fmt.Errorf("%w: %w; start one with `tierctl serve --socket %s`", control.ErrDisconnected, err, socket)
	} else if err != nil {
		return nil, err
	}
	if err := c.borrow(ctx, wanted, openLike); err != nil {
		c.conn.Close()
		c.lifeline.Close()
		return nil, err
	}
	return c, nil
}

func (c *Client) borrow(ctx context.Context, wanted wire.BorrowParams, openLike func(vram.Info) (vram.Device, error)) error {
	theirs, ours, err := os.Pipe()
	if err != nil {
		return err
	}
	defer theirs.Close()
	nofork.Conn(ours)
	c.lifeline = ours
	if err := c.ask(ctx, wire.Borrow, wanted, &c.Lender, theirs); err != nil {
		return err
	}
	if !wanted.Matches(c.Lender) { // an older server has one device, and lends that to all
		return fmt.Errorf("%s: %w: the server at %s has only its %s", wanted.Device, vram.ErrNoDevice, c.socket, c.Lender.Device)
	}
	info := vram.Info{Name: c.Lender.Device, UUID: c.Lender.UUID, Granule: c.Lender.Granule}
	if info.UUID == "" {
		info.Name, _, _ = strings.Cut(c.Lender.Label(), "#")
	}
	if c.dev, err = openLike(info); err != nil {
		return fmt.Errorf("the server at %s uses %s: %w", c.socket, c.Lender.Device, err)
	}
	c.name = c.dev.Info().Name + repetition(c.Lender.Label())
	c.ctx, c.cancel = context.WithCancelCause(c.dev.Alive())
	c.mapping.Lock()
	defer c.mapping.Unlock()
	c.borrower = vram.NewBorrower(c.dev)
	return nil
}

// Name implements [backend.Backend].
func (c *Client) Name() string { return c.name }

// Device implements [backend.Backend].
func (c *Client) Device() vram.Device { return c.dev }

// Err implements [backend.Backend].
func (c *Client) Err() error {
	if err := backend.Lost(c.dev.Alive()); err != nil {
		return err
	}
	if ctx := c.conn.Context(); ctx.Err() != nil {
		return c.explain(context.Cause(ctx))
	}
	return nil
}

// usable is called with c.mu held.
func (c *Client) usable() error {
	if c.shut {
		return errs.ErrStoreClosed
	}
	return c.Err()
}

func (c *Client) enter() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.usable()
	if err == nil {
		c.calls.Add(1)
	}
	return err
}

func (c *Client) call(ctx context.Context, method string, params, result any) error {
	return c.explain(c.conn.Call(ctx, method, params, result))
}

// ask is call for what the server answers at once, unless it is stopped.
func (c *Client) ask(ctx context.Context, method string, params, result any, files ...*os.File) error {
	return c.explain(c.conn.CallPromptly(ctx, method, params, result, files...))
}

func (c *Client) explain(err error) error {
	switch {
	case errors.Is(err, control.ErrUnknownMethod):
		return fmt.Errorf("the server at %s is too old to lend weights; upgrade it: %w", c.socket, err)
	case errors.Is(err, control.ErrDisconnected):
		return fmt.Errorf("the server at %s has gone (%w); leases stay valid, so release them, close this store and connect again", c.socket, err)
	}
	return share.WithDetail(err)
}

// notify drops errors: one means that the connection has ended, which the next call reports.
func (c *Client) notify(name string, body any) { _ = c.conn.Notify(name, body) }

// Recall implements [backend.Backend]. What this process keeps is no lease of a caller's.
func (*Client) Recall(context.Context) {}

// Shut implements [backend.Backend].
func (c *Client) Shut() {
	c.mu.Lock()
	c.shut = true
	c.mu.Unlock()
	c.cancel(errs.ErrStoreClosed)
	c.calls.Wait()
}

// Close implements [backend.Backend].
func (c *Client) Close() (err error) {
	c.mu.Lock()
	consumers, placements := slices.Clone(c.consumers), slices.Clone(c.placements)
	c.mu.Unlock()
	for _, each := range consumers {
		err = errors.Join(err, each.Close())
	}
	for _, p := range placements { // of loads that failed, and then failed to free them
		err = errors.Join(err, p.Free(context.Background()))
	}
	c.mu.Lock()
	c.closed = true
	stopTrace := c.stopTrace
	c.mu.Unlock()
	if stopTrace != nil {
		err = errors.Join(err, stopTrace())
	}
	c.mapping.Lock()
	err = errors.Join(err, c.borrower.Close())
	c.mapping.Unlock()

	// This word spares the server its wait to see whether the process is ending.
	ctx, cancel := context.WithTimeout(context.Background(), leavePatience)
	defer cancel()
	_ = c.call(ctx, wire.Leave, nil, nil)
	c.conn.Close()
	c.recalls.Wait()
	return errors.Join(err, c.lifeline.Close())
}
