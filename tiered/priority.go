package tiered

import "github.com/tierstore/tierstore/internal/trace"

// SetPriority says whose weights go first when room is needed: those of the
// lowest priority, which is zero at first. Every model is still served, since
// any acquire may evict whatever is neither leased nor pinned.
func (m *Model) SetPriority(priority int) error {
	return m.store.placer.setPriority(m, priority)
}

func (s local) setPriority(m *Model, priority int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := m.usable(); err != nil {
		return err
	}
	m.priority = priority
	m.policy.SetPriority(priority)
	s.trace.note(func(w *trace.Writer) { w.Priority(m.name, priority) })
	return nil
}
