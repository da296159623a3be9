package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// lease is a caller's use of one or more grants.
type lease struct {
	consumer       *consumer
	placement      *placement
	groups         []int
	grants         []*grant
	fewGrants      [1]*grant // spares most leases an allocation
	uploaded, read int64
}

// grant is a lease that the server holds for a consumer here. While the server
// has room to spare it gives one for each group, which is kept after use and
// serves that consumer's later leases without a call. Its fields are guarded by Client.mu.
type grant struct {
	id        uint64
	placement *placement
	consumer  *consumer
	users     int
	kept      bool
	keptFor   int           // the group
	ends      vram.Fences   // of the leases that have used it
	released  chan struct{} // made when its last use ends, and closed when the server has been told
}

func (l *lease) Base(group int) vram.Ptr       { return l.placement.Base(group) }
func (l *lease) Moved() (uploaded, read int64) { return l.uploaded, l.read }
func (l *lease) String() string                { return l.placement.manifest.Describe(l.placement.name, l.groups) }

// Leases implements [backend.Backend].
func (c *Client) Leases() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.describe(func(*lease) bool { return true })
}

// describe names the leases that are out and match. It is called with c.mu held.
func (c *Client) describe(matches func(*lease) bool) (names []string) {
	for _, each := range c.consumers {
		for l := range each.leases {
			if matches(l) {
				names = append(names, fmt.Sprintf("%s (consumer %d)", l, each.id))
			}
		}
	}
	slices.Sort(names)
	return names
}

func (c *consumer) TryAcquire(p backend.Placement, groups []int) backend.Lease {
	l := &lease{consumer: c, placement: p.(*placement), groups: groups}
	if kept, _ := l.fromKept(); !kept {
		return nil
	}
	return l
}

func (c *consumer) Acquire(ctx context.Context, p backend.Placement, groups []int) (backend.Lease, error) {
	l := &lease{consumer: c, placement: p.(*placement), groups: groups}
	kept, err := l.fromKept()
	if err == nil && !kept {
		err = l.fromServer(ctx)
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

// fromKept serves the lease from kept grants, if they cover it.
func (l *lease) fromKept() (bool, error) {
	c := l.consumer.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := l.consumer.usable(l.placement); err != nil || !l.consumer.keeps(l.placement, l.groups) {
		return false, err
	}
	l.grants = l.fewGrants[:0]
	for _, g := range l.groups {
		kept := l.consumer.kept[group{l.placement, g}]
		kept.users++
		l.grants = append(l.grants, kept)
	}
	if c.hits[l.placement.id] += int64(len(l.groups)); c.stopHits == nil {
		c.stopHits = time.AfterFunc(hitsEvery, c.reportHits).Stop
	}
	l.consumer.leases[l] = struct{}{}
	return true, nil
}

func (l *lease) fromServer(ctx context.Context) error {
	c := l.consumer.client
	if err := c.enter(); err != nil {
		return err
	}
	defer c.calls.Done()
	ctx, done := await.EndingWith(ctx, l.placement.ctx)
	defer done()

	// The server counts a lease as held until it hears otherwise, so a host
	// that ran far ahead of its stream would make it evict everything.
	if err := c.awaitReleases(ctx, l.consumer, 1); err != nil {
		return err
	}
	c.awaitGrace(ctx, l.consumer)
	err := l.request(ctx)
	if errors.Is(err, errs.ErrBusy) { // perhaps only by leases that have ended here
		if err = c.giveUp(ctx, func(*grant) bool { return true }); err == nil {
			err = l.request(ctx)
		}
	}
	return err
}

func (l *lease) request(ctx context.Context) error {
	c, ids := l.consumer.client, make([]uint64, max(len(l.groups), 1))
	c.mu.Lock()
	for i := range ids {
		c.lastGrant++
		ids[i] = c.lastGrant
	}
	recalls := c.keptRecalls
	c.mu.Unlock()

	var granted wire.Granted
	err := c.call(ctx, wire.Acquire, wire.Use{Consumer: l.consumer.id, Lease: ids[0], Model: l.placement.id, Groups: l.groups}, &granted)
	if err == nil {
		if !granted.Keep {
			ids = ids[:1]
		}
		err = l.bind(ctx, ids, granted.Blocks)
	}
	if err == nil {
		l.uploaded, l.read = granted.Uploaded, granted.Read
		err = l.enter(ids, func() bool { return granted.Keep && c.keptRecalls == recalls })
	}
	if err != nil {
		c.notify(wire.Release, ids) // in case they were granted
	}
	return err
}

func (l *lease) enter(ids []uint64, mayKeep func() bool) error {
	c, owner := l.consumer.client, l.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := owner.usable(l.placement); err != nil {
		return err
	}
	for i, id := range ids {
		g := &grant{id: id, placement: l.placement, consumer: owner, users: 1}
		if mayKeep() {
			if key := (group{l.placement, l.groups[i]}); owner.kept[key] == nil {
				owner.kept[key], g.kept, g.keptFor = g, true, key.index
			}
		}
		c.grants[id], l.grants = g, append(l.grants, g)
	}
	owner.leases[l] = struct{}{}
	return nil
}
