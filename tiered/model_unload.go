package tiered

import (
	"context"
	"errors"
	"slices"

	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/vram"
)

// Unload unpins the model, waits for queued work that uses it, and returns its
// memory to the driver and the system. While it is leased, Unload changes
// nothing and returns an [ErrLeased]. After any other error the model is out of
// use, and calling Unload again, or closing the store, frees the rest.
func (m *Model) Unload(ctx context.Context) error {
	s := m.store
	m.unloading.Lock()
	defer m.unloading.Unlock()
	s.awaitKept(ctx)

	s.mu.Lock()
	listed := slices.Contains(s.models, m)
	err := m.leasedError()
	if err == nil && !m.unloaded {
		s.trace.note(func(w *trace.Writer) { w.Unload(m.name) })
		m.unloaded = true
		s.serve()
	}
	s.mu.Unlock()
	if err != nil || !listed {
		return err
	}

	m.cancel(m.unloadedError())
	m.forget()
	if err := s.placer.detach(ctx, m); err != nil {
		return err
	}
	for i := range m.blocks {
		if err := s.pool.Retire(ctx, m.blocks[i].memory); err != nil {
			return err
		}
	}
	if err := m.unreserve(); err != nil {
		return err
	}
	if err := s.trim(ctx); err != nil {
		return err
	}
	if s.ram != nil {
		s.ram.Trim()
	}

	s.mu.Lock()
	s.models = slices.DeleteFunc(s.models, func(other *Model) bool { return other == m })
	s.counters.DropModel(m.name)
	s.mu.Unlock()
	return m.closeFiles()
}

// trim returns the empty slabs to the driver. Those that a stopped client still maps go when it lets go.
func (s *Store) trim(ctx context.Context) error {
	s.pool.Shed(0)
	if err := s.pool.Reap(ctx); !errors.Is(err, vram.ErrStillLent) {
		return err
	}
	return nil
}

func (m *Model) closeFiles() error {
	if m.packs != nil {
		return errors.Join(m.packs.Close(), m.source.close())
	}
	return m.source.close()
}

func (m *Model) leasedError() error {
	return m.store.leasedError("the model "+quote(m.name), func(l *Lease) bool { return l.model == m })
}

// forget takes the model out of both tiers and the policy.
func (m *Model) forget() {
	s := m.store
	s.mu.Lock()
	if m.policy == nil {
		s.mu.Unlock()
		return
	}
	for i := range m.groups {
		s.unpinGroup(&m.groups[i])
	}
	m.policy.Sleep() // so that no new work starts
	s.mu.Unlock()

	m.work.Wait()

	s.mu.Lock()
	defer s.mu.Unlock()
	m.policy.Remove()
	m.policy = nil
	for i := range m.blocks {
		if s.ram != nil {
			s.uncache(&m.blocks[i])
		}
	}
	s.serve()
}

// abandon frees a model that failed to load. Nobody can try that again, so Close does.
func (m *Model) abandon() error {
	err := m.unreserve()
	if err != nil {
		s := m.store
		s.mu.Lock()
		s.abandoned = append(s.abandoned, m)
		s.mu.Unlock()
	}
	return errors.Join(err, m.closeFiles())
}

func (m *Model) unreserve() error {
	if m.base == 0 || m.unloading.unreserved {
		return nil
	}
	err := m.store.dev.Unreserve(m.base, m.layout.DenseSize)
	m.unloading.unreserved = err == nil
	return err
}
