package tiered

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tierstore/tierstore/vram"
)

// Acquire leases the groups, all or none. When it returns, every byte has been
// read, and the consumer's stream waits for whatever is still being copied.
//
// If leases fill the budget it waits its turn, which comes sooner for a consumer
// that holds leases already. It returns an [ErrTooLarge] at once if the groups
// can never fit, and an [ErrBusy] if waiting would deadlock.
func (c *Consumer) Acquire(ctx context.Context, m *Model, groups ...string) (*Lease, error) {
	l := &Lease{consumer: c, model: m}
	var err error
	if l.groups, err = m.resolve(l.fewGroups[:0], c.store, groups); err != nil {
		return nil, err
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if err := c.store.placer.acquire(ctx, l); err != nil {
		return nil, err
	}
	return l, nil
}

// TryAcquire is Acquire if that would neither wait nor fetch. Otherwise, and for
// anything that Acquire would refuse, it changes nothing and returns nil.
func (c *Consumer) TryAcquire(m *Model, groups ...string) *Lease {
	l, s := &Lease{consumer: c, model: m}, c.store
	var err error
	if l.groups, err = m.resolve(l.fewGroups[:0], s, groups); err != nil || !s.placer.tryAcquire(l) {
		return nil
	}
	return l
}

func (s local) tryAcquire(l *Lease) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.consumer.usable(l.model) != nil || len(s.waiters) > 0 || !l.resident() || !s.grant(l) {
		return false
	}
	l.consumer.advance()
	return true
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

func (s local) acquire(ctx context.Context, l *Lease) error {
	c := l.consumer
	s.mu.Lock()
	if err := c.usable(l.model); err != nil {
		s.mu.Unlock()
		return err
	}
	granted := len(s.waiters) == 0 && s.surelyFits(l) && s.grant(l)
	if granted && len(l.arrivals) == 0 {
		c.advance()
		s.mu.Unlock()
		return nil
	}

	s.calls.Add(1)
	defer s.calls.Done()
	c.work.Add(1)
	defer c.work.Done()
	if !granted {
		if err := s.waitForRoom(ctx, l); err != nil {
			s.mu.Unlock()
			return err
		}
	}
	c.advance()
	s.mu.Unlock()

	err := l.await(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	l.stopWaiting()
	if err != nil {
		s.revoke(l)
	}
	return err
}

// surelyFits is a quick check that saves evicting for a lease that is then refused.
func (s *Store) surelyFits(l *Lease) bool {
	room := s.room() - s.top.Pinned.Load()
	for g := range l.each {
		room -= g.footprint
	}
	return room >= 0
}

// grant makes room for the lease and starts its loads, or changes nothing.
func (s *Store) grant(l *Lease) bool {
	c := l.consumer
	s.grants++
	if c.stream == nil && !c.cursor.Hold(l.groups) || c.stream != nil && !c.cursor.Acquire(l.groups) {
		return false
	}
	s.shareRAM()
	l.id = s.grants
	s.trace.acquired(l)
	l.list()
	s.recallKept()
	for g := range l.each {
		a := arrival{prefetched: g.prefetched, demanded: g.fetchedIn == s.grants}
		g.prefetched = false
		for _, b := range g.blocks {
			if b.leases++; b.leases == 1 {
				s.top.Leased.Add(b.policy.Bytes())
			}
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
			l.count(a, s.topTier)
		}
	}
	return true
}

// revoke gives a granted lease's room back.
func (s *Store) revoke(l *Lease) {
	c := l.consumer
	for g := range l.each {
		for _, b := range g.blocks {
			if b.leases--; b.leases == 0 {
				s.top.Leased.Add(-b.policy.Bytes())
			}
		}
	}
	c.cursor.Release(l.groups)
	s.trace.released(l)
	l.unlist()
	s.serve()
}

// list and unlist keep the consumer's leases. They are called with Store.mu held.
func (l *Lease) list() {
	c := l.consumer
	l.index, c.leases = len(c.leases), append(c.leases, l)
}

func (l *Lease) unlist() {
	c := l.consumer
	last := len(c.leases) - 1
	c.leases[l.index], c.leases[last].index = c.leases[last], l.index
	c.leases[last], c.leases = nil, c.leases[:last]
	if last == 0 && c.emptied != nil {
		close(c.emptied)
		c.emptied = nil
	}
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
	l.account(reached, time.Since(began))
	return nil
}

func (l *Lease) explain(err error) error {
	if errors.Is(err, ErrClosed) {
		return err
	}
	return fmt.Errorf("loading %s: %w", l, err)
}

// stopWaiting cancels the loads that were started on demand and that nobody wants any more.
func (l *Lease) stopWaiting() {
	for _, a := range l.arrivals {
		for _, load := range a.loads {
			load.wanted--
			load.abandon()
		}
	}
	l.arrivals = nil
}
