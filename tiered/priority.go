package tiered

import (
	"context"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/trace"
)

// SetPriority says whose weights go first when room is needed: those of the
// lowest priority, which is zero at first. Every model is still served, since
// any acquire may evict whatever is neither leased nor pinned.
func (m *Model) SetPriority(priority int) error {
	s := m.store
	if s.link != nil {
		return m.forward(context.Background(), wire.Priority, wire.PriorityParams{Model: m.attachedAs.Model, Priority: priority})
	}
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
