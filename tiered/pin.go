package tiered

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/trace"
)

// Pin loads the groups, or with none named the whole model, and keeps them in
// the top tier until Unpin or Unload. It is all or nothing, and does not nest.
// Using pinned groups still takes a lease.
//
// If leases fill the budget, Pin waits for their release. It cannot tell whose
// they are, so release your own first.
func (m *Model) Pin(ctx context.Context, groups ...string) error {
	return m.store.placer.pin(ctx, m, groups)
}

func (s local) pin(ctx context.Context, m *Model, groups []string) error {
	return m.whileLoaded(ctx, m.orAll(groups), func(l *Lease) error {
		var added []*group
		for g := range l.each {
			if !g.pinned {
				added = append(added, g)
				s.pinGroup(g)
			}
		}
		if err := s.tooLargeError(l); err != nil { // the budget has shrunk while they loaded
			for _, g := range added {
				s.unpinGroup(g)
			}
			return err
		}
		s.trace.note(func(w *trace.Writer) { w.Pin(m.name, namesOf(l.groups)) })
		return nil
	})
}

// Unpin lets the groups, or with none named the whole model, be evicted again.
func (m *Model) Unpin(groups ...string) error {
	return m.store.placer.unpin(m, groups)
}

func (s local) unpin(m *Model, groups []string) error {
	named, err := m.resolve(nil, s.Store, m.orAll(groups))
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := m.usable(); err != nil {
		return err
	}
	for _, g := range named {
		s.unpinGroup(g.Ref.(*group))
	}
	s.trace.note(func(w *trace.Writer) { w.Unpin(m.name, namesOf(named)) })
	s.serve()
	return nil
}

// whileLoaded brings the groups to the top tier, and calls do with Store.mu held before it lets go of them.
func (m *Model) whileLoaded(ctx context.Context, names []string, do func(*Lease) error) error {
	s := m.store
	if err := s.enter(); err != nil {
		return err
	}
	defer s.calls.Done()
	c := s.newConsumer(nil, clientID{})
	l, err := c.Acquire(ctx, m, names...)
	if err == nil {
		s.mu.Lock()
		err = do(l)
		s.revoke(l)
		s.mu.Unlock()
	}
	if closeErr := c.Close(); closeErr != nil {
		return errors.Join(err, fmt.Errorf("after loading: %w", closeErr))
	}
	return err
}

func (s *Store) pinGroup(g *group) {
	g.pinned = true
	s.pinChanges++
	for _, b := range g.blocks {
		if b.pins++; b.pins == 1 {
			s.pinned[b] = struct{}{}
			s.policy.Pin(b.policy)
			s.top.Pinned.Add(b.policy.Bytes())
		}
	}
}

func (s *Store) unpinGroup(g *group) {
	if !g.pinned {
		return
	}
	g.pinned = false
	s.pinChanges++
	for _, b := range g.blocks {
		if b.pins--; b.pins == 0 {
			delete(s.pinned, b)
			s.policy.Unpin(b.policy)
			s.top.Pinned.Add(-b.policy.Bytes())
		}
	}
}
