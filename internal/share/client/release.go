package client

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

// releaseGrace is how long an acquire waits for the release just before it.
// If that is reported first, the server has one group's room more to fetch into.
const releaseGrace = 500 * time.Microsecond

// Release ends the lease's use of its grants.
func (l *lease) Release() error {
	c := l.consumer.client
	end, err := backend.MarkEnd(l.consumer.stream)
	if err != nil {
		return fmt.Errorf("releasing %s: %w", l, err)
	}
	c.mu.Lock()
	delete(l.consumer.leases, l)
	over := l.grants[:0]
	for _, g := range l.grants {
		if end != nil {
			g.ends = g.ends.With(end)
		}
		if g.users--; c.finish(g) {
			over = append(over, g)
		}
	}
	c.mu.Unlock()
	for _, g := range over {
		c.report(g)
	}
	return nil
}

// finish reports whether the grant has just become one to report.
func (c *Client) finish(g *grant) bool {
	if g.users > 0 || g.kept || g.released != nil {
		return false
	}
	g.released = make(chan struct{})
	delete(c.grants, g.id)
	c.ending = append(c.ending, g)
	return true
}

// report tells the server of a release, once the streams have passed it.
func (c *Client) report(g *grant) {
	tell := func() {
		for _, end := range g.ends {
			<-end.Done()
		}
		c.notify(wire.Release, []uint64{g.id})
		c.mu.Lock()
		defer c.mu.Unlock()
		c.ending = slices.DeleteFunc(c.ending, func(other *grant) bool { return other == g })
		close(g.released)
	}
	if slices.ContainsFunc(g.ends, func(f *vram.Fence) bool { return !f.Passed() }) {
		go tell() // Free waits for g.released
	} else {
		tell()
	}
}

// releasing returns the grants that match and have ended but are not yet reported, oldest first.
func (c *Client) releasing(matches func(*grant) bool) []*grant {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.ending), func(g *grant) bool { return !matches(g) })
}

func awaitAll(ctx context.Context, grants []*grant) error {
	for _, g := range grants {
		if err := await.Closed(ctx, g.released); err != nil {
			return err
		}
	}
	return nil
}

// awaitReleases waits for all but the newest few releases of a consumer, or of all if it is nil.
func (c *Client) awaitReleases(ctx context.Context, of *consumer, but int) error {
	grants := c.releasing(func(g *grant) bool { return of == nil || g.consumer == of })
	return awaitAll(ctx, grants[:max(len(grants)-but, 0)])
}

func (c *Client) awaitGrace(ctx context.Context, of *consumer) {
	ctx, cancel := context.WithTimeout(ctx, releaseGrace)
	defer cancel()
	_ = c.awaitReleases(ctx, of, 0) // running out of time is the usual end
}

// giveUp stops keeping the grants that match, and waits until those not in use are reported.
func (c *Client) giveUp(ctx context.Context, matches func(*grant) bool) error {
	var over []*grant
	c.mu.Lock()
	for _, g := range c.grants {
		if !g.kept || !matches(g) {
			continue
		}
		delete(g.consumer.kept, group{g.placement, g.keptFor})
		if g.kept = false; c.finish(g) {
			over = append(over, g)
		}
	}
	c.mu.Unlock()
	for _, g := range over {
		c.report(g)
	}
	return awaitAll(ctx, c.releasing(matches))
}

// onRecall runs on the connection's reader, so it leaves the work to a goroutine.
func (c *Client) onRecall(m *control.Message) {
	var r wire.Recalled
	c.mu.Lock()
	defer c.mu.Unlock()
	if m.Decode(&r) != nil || c.closed {
		return
	}
	if r.Kept {
		c.keptRecalls++ // a grant on its way here was allowed before this
	}
	c.recalls.Go(func() {
		c.mapping.Lock()
		r.Slabs = slices.DeleteFunc(r.Slabs, func(slab uint64) bool { return c.borrower != nil && !c.giveBack(slab) })
		c.mapping.Unlock()
		if len(r.Slabs) > 0 {
			c.notify(wire.Returned, wire.Recalled{Slabs: r.Slabs})
		}
		if r.Kept && c.giveUp(c.conn.Context(), func(*grant) bool { return true }) == nil {
			c.notify(wire.Returned, wire.Recalled{Kept: true})
		}
	})
}
