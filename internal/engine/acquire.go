package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// Acquire implements [backend.Consumer].
func (c *Consumer) Acquire(ctx context.Context, p backend.Placement, groups []int) (backend.Lease, error) {
	l := c.newLease(p.(*Placement), groups)
	if err := l.acquire(ctx); err != nil {
		return nil, err
	}
	return l, nil
}

// TryAcquire implements [backend.Consumer].
func (c *Consumer) TryAcquire(p backend.Placement, groups []int) backend.Lease {
	e, l := c.engine, c.newLease(p.(*Placement), groups)
	e.mu.Lock()
	defer e.mu.Unlock()
	if c.usable(l.placement) != nil || l.placement.narrowsSoon() || !l.resident() || !e.grantAtOnce(l) {
		return nil
	}
	c.advance()
	return l
}

func (l *Lease) resident() bool {
	for g := range l.each {
		for _, b := range g.blocks {
			if !b.filled || b.load != nil {
				return false
			}
		}
	}
	return true
}

func (l *Lease) acquire(ctx context.Context) error {
	c, e := l.consumer, l.consumer.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := c.usable(l.placement); err != nil {
		return err
	}
	if len(e.reservations) > 0 && !l.resident() {
		e.oustAll(l.placement.reservation)
	}
	granted := e.surelyFits(l) && e.grantAtOnce(l)
	if granted && len(l.arrivals) == 0 {
		c.advance()
		return nil
	}

	e.calls.Add(1)
	defer e.calls.Done()
	c.work.Add(1)
	defer c.work.Done()
	if !granted {
		if err := e.waitForRoom(ctx, l); err != nil {
			return err
		}
	}
	c.advance()
	e.mu.Unlock()
	err := l.await(ctx)
	e.mu.Lock()
	if l.stopWaiting(); err != nil {
		e.revoke(l)
	}
	return err
}

// surelyFits is a quick check that saves evicting for a lease that is then refused.
func (e *Engine) surelyFits(l *Lease) bool {
	room := e.room() - e.top.Pinned.Load()
	for g := range l.each {
		room -= g.footprint
	}
	return room >= 0
}

// grantAtOnce grants the lease if that passes nobody.
func (e *Engine) grantAtOnce(l *Lease) bool {
	q := l.consumer.quota
	if !e.line.empty() || q != nil && (!q.line.empty() || !q.fits(l)) || !e.grant(l) {
		return false
	}
	q.charge(l, 1)
	return true
}

// grant makes room for the lease and starts its loads, or changes nothing.
func (e *Engine) grant(l *Lease) bool {
	c := l.consumer
	if l.placement.narrow() != nil {
		return false
	}
	e.grants++
	e.followAllowance()
	if c.stream == nil && !c.cursor.Hold(l.groups) || c.stream != nil && !c.cursor.Acquire(l.groups) {
		return false
	}
	e.fileClaims()
	l.id = e.grants
	e.trace.acquired(l)
	l.list()
	e.recallKept()
	for g := range l.each {
		a := arrival{prefetched: g.prefetched, demanded: g.fetchedIn == e.grants}
		g.prefetched = false
		for _, b := range g.blocks {
			if b.leases++; b.leases == 1 {
				e.top.Leased.Add(b.policy.Bytes())
			}
			b.passTo(c.quota)
			l.uploaded, l.read = l.uploaded+b.uploaded, l.read+b.read
			b.uploaded, b.read, b.aheadFor = 0, 0, nil
			if b.load != nil {
				b.load.want()
				a.loads = append(a.loads, b.load)
			}
		}
		if len(a.loads) > 0 {
			l.arrivals = append(l.arrivals, a)
		} else if c.stream != nil {
			l.count(a, e.topTier)
		}
	}
	return true
}

// revoke gives a granted lease's room back.
func (e *Engine) revoke(l *Lease) {
	c := l.consumer
	for g := range l.each {
		for _, b := range g.blocks {
			if b.leases--; b.leases == 0 {
				e.top.Leased.Add(-b.policy.Bytes())
			}
		}
	}
	c.quota.charge(l, -1)
	c.cursor.Release(l.groups)
	e.trace.released(l)
	l.unlist()
	e.serve()
}

// await waits until the lease's loads are queued, and orders the consumer's stream after them.
func (l *Lease) await(ctx context.Context) (err error) {
	if len(l.arrivals) == 0 {
		return nil
	}
	stream, began := l.consumer.stream, time.Now()
	var reached *vram.Fence
	if stream != nil {
		if reached, err = stream.TimedFence(); err != nil {
			return err
		}
	}
	var ends vram.Fences
	for _, a := range l.arrivals {
		for _, load := range a.loads {
			if err := load.wait(ctx); err != nil {
				return err
			}
			if load.err != nil {
				return l.explain(load.err)
			}
			if load.end != nil {
				ends = ends.With(load.end)
			}
		}
	}
	if stream == nil {
		return ends.Wait(ctx)
	}
	for _, end := range ends {
		if err := stream.After(end); err != nil {
			return err
		}
	}
	l.countArrivals(reached, time.Since(began))
	return nil
}

func (l *Lease) explain(err error) error {
	if errors.Is(err, errs.ErrClosed) {
		return err
	}
	return fmt.Errorf("loading %s: %w", l, err)
}

// stopWaiting cancels the loads that were started on demand and that nobody wants any more.
func (l *Lease) stopWaiting() {
	for _, a := range l.arrivals {
		for _, load := range a.loads {
			spared := min(load.spared, l.read)
			l.read, load.spared = l.read-spared, load.spared-spared
			load.wanted--
			load.abandon()
		}
	}
	l.arrivals = nil
}
