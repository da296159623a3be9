package engine

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// keptPatience is how long a call waits for clients to give up the leases that they only keep.
const keptPatience = time.Second

// Account is who holds leases from another process. It is all that an engine knows of clients.
type Account struct {
	engine *Engine
	name   string
	client Client
	quota  *quota

	keptOut bool // the client may be keeping leases; guarded by Engine.mu
}

// Client is the process behind an account.
type Client interface {
	// RecallKept asks for the leases that the client keeps but does not use. It does not wait,
	// and takes no lock under which the engine is called. The channel closes at the answer, or at the client's end.
	RecallKept() <-chan struct{}
	// Holdings returns the client's leases, and the bytes that it maps.
	Holdings() (leases int, mapped int64)
}

// NewAccount opens an account that may lease and pin limit bytes, or any number if that is zero.
func (e *Engine) NewAccount(name string, limit int64, client Client) *Account {
	a := &Account{engine: e, name: name, client: client}
	if limit > 0 {
		a.quota = newQuota(e, limit)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.accounts = append(e.accounts, a)
	return a
}

// Close is for an account whose calls have been cancelled. Under a quota its pins end too, or they would be nobody's.
func (a *Account) Close() {
	e := a.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if a.quota != nil {
		a.quota.limit = 0 // so that no pin under way outlasts this
		for _, p := range e.placements {
			p.withdrawPins(a.quota, p.manifest.All())
		}
	}
	e.serve()
	e.accounts = slices.DeleteFunc(e.accounts, func(other *Account) bool { return other == a })
}

// NewConsumer returns the stand-in for one of the client's consumers, on a stream with no work of its own.
func (a *Account) NewConsumer(id int) (*Consumer, error) {
	e := a.engine
	stream, err := vram.NewStream(e.dev, e.counters)
	if err != nil {
		return nil, err
	}
	c := e.enlist(&Consumer{name: a.name + " consumer " + strconv.Itoa(id), account: a, quota: a.quota, stream: stream})
	if c.id == 0 {
		return nil, errors.Join(errs.ErrStoreClosed, stream.Close())
	}
	return c, nil
}

// CloseWhenIdle is Close once the acquires that were cancelled have let go.
func (c *Consumer) CloseWhenIdle() error {
	for {
		if err := c.Close(); !errors.Is(err, errs.ErrLeased) {
			return err
		}
		emptied := make(chan struct{})
		if c.engine.mu.Lock(); len(c.leases) == 0 {
			close(emptied)
		} else {
			c.emptied = emptied
		}
		c.engine.mu.Unlock()
		<-emptied
	}
}

// On returns a placement whose pins and wakes count against the account.
func (a *Account) On(p backend.Placement) backend.Placement {
	return accounted{p.(*Placement), a.quota}
}

type accounted struct {
	*Placement
	quota *quota
}

func (a accounted) Pin(ctx context.Context, groups []int) (func(), error) {
	return a.pin(ctx, a.quota, groups)
}

func (a accounted) Wake(ctx context.Context, groups []int) error { return a.wake(ctx, a.quota, groups) }

// Keep replaces an account's lease by one for each group, which the client may keep past
// their use and end one by one. It returns nil if there is no room to spare for that.
func (l *Lease) Keep() []*Lease {
	c, e := l.consumer, l.consumer.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.policy.Roomy() || !e.line.empty() || e.closed || len(l.groups) == 0 {
		return nil
	}
	if q := c.quota; q != nil && (!q.line.empty() || l.placement.bytes > q.limit) {
		return nil
	}
	c.account.keptOut = true
	e.trace.released(l) // as a replay should see it: the room is there for the asking
	l.unlist()
	parts := make([]*Lease, len(l.groups))
	for i := range parts {
		parts[i] = &Lease{consumer: c, placement: l.placement, groups: l.groups[i : i+1]}
		parts[i].list()
	}
	return parts
}

// recallKept asks the clients for the leases that they keep, if room has become short. It is called with e.mu held.
func (e *Engine) recallKept() {
	if len(e.accounts) > 0 && (!e.line.empty() || !e.policy.Roomy()) {
		for _, a := range e.accounts {
			a.recallKept()
		}
	}
}

func (a *Account) recallKept() {
	if a.keptOut {
		a.keptOut = false
		a.client.RecallKept()
	}
}

// Recall implements [backend.Backend].
func (e *Engine) Recall(ctx context.Context) {
	e.makeWay()
	var answers []<-chan struct{}
	e.mu.Lock()
	for _, a := range e.accounts {
		answers = append(answers, a.client.RecallKept())
	}
	if e.mu.Unlock(); len(answers) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, keptPatience)
	defer cancel()
	for _, answered := range answers {
		_ = await.Closed(ctx, answered) // the leases that stay out are named by the caller
	}
}
