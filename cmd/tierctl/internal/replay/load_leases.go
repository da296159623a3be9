package replay

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/trace"
)

func (l *loader) consumer(name int64) *consumer {
	c := l.active[name]
	if c == nil {
		c = &consumer{index: int32(l.consumers)}
		l.active[name] = c
		l.consumers++
	}
	return c
}

func (l *loader) endConsumer(name int64) error {
	c := l.active[name]
	if c == nil {
		return nil
	}
	if c.leases > 0 {
		return fmt.Errorf("consumer %d ends while it holds a lease; release that first", name)
	}
	l.releaseUnnamed(c)
	delete(l.active, name)
	l.emit(event{kind: trace.EndConsumer, subject: c.index})
	return nil
}

func (l *loader) acquire(rec *trace.Record, groups []int32) error {
	c := l.consumer(rec.Consumer)
	e := l.list(trace.Acquire, c.index, groups)
	switch other, taken := l.leases[rec.ID]; {
	case !rec.HasID:
		l.releaseUnnamed(c)
		c.unnamed = &e
	case taken:
		return fmt.Errorf("the id %d still belongs to the acquire on line %d; release that first, or use another id", rec.ID, other.line)
	default:
		l.leases[rec.ID] = lease{e, c, rec.Line}
		c.leases++
	}
	l.Acquires++
	l.hold(e, rec.Line)
	return nil
}

func (l *loader) release(id uint64) error {
	ended, held := l.leases[id]
	if !held {
		return fmt.Errorf(`no lease has the id %d; a release takes the "id" of an earlier acquire, once`, id)
	}
	delete(l.leases, id)
	ended.holder.leases--
	l.unhold(trace.Release, ended.acquire)
	return nil
}

func (l *loader) releaseUnnamed(c *consumer) {
	if c.unnamed != nil {
		l.unhold(trace.Release, *c.unnamed)
		c.unnamed = nil
	}
}

// releaseUnnamedOf ends the leases with no id that hold some of a model.
func (l *loader) releaseUnnamedOf(model int32) {
	ofModel := func(g int32) bool { return l.groups[g].model == model }
	var holders []*consumer
	for _, c := range l.active {
		if c.unnamed != nil && slices.ContainsFunc(l.groupsOf(*c.unnamed), ofModel) {
			holders = append(holders, c)
		}
	}
	// The map's order would make replays differ.
	slices.SortFunc(holders, func(a, b *consumer) int { return cmp.Compare(a.index, b.index) })
	for _, c := range holders {
		l.releaseUnnamed(c)
	}
}

// setPinned returns the groups that it changed, since pins do not nest.
func (l *loader) setPinned(groups []int32, pinned bool) (changed []int32) {
	for _, g := range groups {
		if l.states[g].pinned != pinned {
			l.states[g].pinned = pinned
			changed = append(changed, g)
		}
	}
	return changed
}

func (l *loader) unpin(groups []int32) {
	l.unhold(trace.Unpin, l.list(trace.Unpin, 0, l.setPinned(groups, false)))
}

// hold emits an acquire or a pin.
func (l *loader) hold(e event, line int) {
	var own int64
	for _, g := range l.groupsOf(e) {
		own += l.groups[g].bytes
		if l.states[g].holds++; l.states[g].holds == 1 {
			l.held += l.groups[g].bytes
		}
	}
	if l.held > l.LeastBudget() {
		l.peaks = append(l.peaks, peak{e.kind, line, own, l.held})
	}
	l.emit(e)
}

// unhold emits a release or an unpin of the groups that e lists.
func (l *loader) unhold(kind trace.Kind, e event) {
	for _, g := range l.groupsOf(e) {
		if l.states[g].holds--; l.states[g].holds == 0 {
			l.held -= l.groups[g].bytes
		}
	}
	e.kind = kind
	l.emit(e)
}
