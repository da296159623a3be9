package tiered

import (
	"context"
	"slices"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

// release ends a lease's use of its grants.
func (l *link) release(lease *Lease, end *vram.Fence) {
	l.store.mu.Lock()
	lease.unlist()
	l.mu.Lock()
	l.store.mu.Unlock()
	over := lease.grants[:0]
	for _, g := range lease.grants {
		if end != nil {
			g.ends = g.ends.With(end)
		}
		if g.users--; l.finish(g) {
			over = append(over, g)
		}
	}
	l.mu.Unlock()
	for _, g := range over {
		l.report(g)
	}
}

// finish reports whether the grant has just become one to report.
func (l *link) finish(g *grant) bool {
	if g.users > 0 || g.keptFor != nil || g.released != nil {
		return false
	}
	g.released = make(chan struct{})
	delete(l.grants, g.id)
	l.ending = append(l.ending, g)
	return true
}

// report tells the server of a release, once the streams have passed it.
func (l *link) report(g *grant) {
	tell := func() {
		for _, end := range g.ends {
			<-end.Done()
		}
		l.notify(wire.Release, []uint64{g.id})
		l.mu.Lock()
		defer l.mu.Unlock()
		l.ending = slices.DeleteFunc(l.ending, func(other *grant) bool { return other == g })
		close(g.released)
	}
	if slices.ContainsFunc(g.ends, func(f *vram.Fence) bool { return !f.Passed() }) {
		go tell() // Unload waits for g.released
	} else {
		tell()
	}
}

// releasing returns the grants that match and have ended but are not yet reported, oldest first.
func (l *link) releasing(matches func(*grant) bool) []*grant {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.ending), func(g *grant) bool { return !matches(g) })
}

func awaitAll(ctx context.Context, grants []*grant) error {
	for _, g := range grants {
		if err := awaitClosed(ctx, g.released); err != nil {
			return err
		}
	}
	return nil
}

// awaitReleases waits for all but the newest few releases of a consumer, or of all if it is nil.
func (l *link) awaitReleases(ctx context.Context, c *Consumer, but int) error {
	grants := l.releasing(func(g *grant) bool { return c == nil || g.consumer == c })
	return awaitAll(ctx, grants[:max(len(grants)-but, 0)])
}

func (l *link) awaitGrace(ctx context.Context, c *Consumer) {
	ctx, cancel := context.WithTimeout(ctx, releaseGrace)
	defer cancel()
	_ = l.awaitReleases(ctx, c, 0) // running out of time is the usual end
}

func (l *link) sync(ctx context.Context, c *Consumer) error {
	if err := c.awaitStream(ctx); err != nil {
		return err
	}
	return l.awaitReleases(ctx, c, 0)
}

func (l *link) endConsumer(c *Consumer) {
	_ = l.giveUp(context.Background(), func(g *grant) bool { return g.consumer == c }) // fails only with its context
	l.notify(wire.EndConsumer, c.id)
}

// giveUp stops keeping the grants that match, and waits until those not in use are reported.
func (l *link) giveUp(ctx context.Context, matches func(*grant) bool) error {
	var over []*grant
	l.mu.Lock()
	for _, g := range l.grants {
		if g.keptFor == nil || !matches(g) {
			continue
		}
		delete(g.consumer.kept, g.keptFor)
		if g.keptFor = nil; l.finish(g) {
			over = append(over, g)
		}
	}
	l.mu.Unlock()
	for _, g := range over {
		l.report(g)
	}
	return awaitAll(ctx, l.releasing(matches))
}

// onRecall runs on the connection's reader, so it leaves the work to a goroutine.
func (l *link) onRecall(m *control.Message) {
	var r wire.Recalled
	l.mu.Lock()
	defer l.mu.Unlock()
	if m.Decode(&r) != nil || l.closed {
		return
	}
	if r.Kept {
		l.recalls++ // a grant on its way here was allowed before this
	}
	l.work.Go(func() {
		l.mapping.Lock()
		r.Slabs = slices.DeleteFunc(r.Slabs, func(slab uint64) bool { return l.borrower != nil && !l.giveBack(slab) })
		l.mapping.Unlock()
		if len(r.Slabs) > 0 {
			l.notify(wire.Returned, wire.Recalled{Slabs: r.Slabs})
		}
		if r.Kept && l.giveUp(l.conn.Context(), func(*grant) bool { return true }) == nil {
			l.notify(wire.Returned, wire.Recalled{Kept: true})
		}
	})
}
