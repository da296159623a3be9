package tiered

import (
	"context"
	"errors"
	"fmt"
	"sort"

	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
)

// Sleep moves the model down to [stats.RAM] or [stats.NVMe], and returns its
// device memory to the driver. Pinned groups stay where they are. RAM takes as
// much as it has room for, and keeps it while running models do not need that.
// With the device none, the model is in RAM already and only NVMe frees memory.
//
// A leased model gives an [ErrLeased]. A sleeping one can still be acquired.
func (m *Model) Sleep(ctx context.Context, to stats.Tier) error {
	if to != stats.RAM && to != stats.NVMe {
		return fmt.Errorf("%w: a model sleeps in ram or nvme, not %s", ErrArgument, to)
	}
	return m.store.placer.sleep(ctx, m, to)
}

func (s local) sleep(ctx context.Context, m *Model, to stats.Tier) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.calls.Done()
	if to == s.topTier {
		return nil
	}
	s.awaitKept(ctx)
	if err := m.leaveTop(ctx); err != nil {
		return err
	}
	if err := s.trim(ctx); err != nil || s.ram == nil {
		return err
	}
	if to == stats.RAM {
		return m.readIntoRAM(ctx)
	}
	for i := range m.blocks {
		s.uncache(&m.blocks[i])
	}
	s.ram.Trim()
	return nil
}

// leaveTop evicts the model, waiting out the loads that it has under way.
func (m *Model) leaveTop(ctx context.Context) error {
	s := m.store
	for {
		s.mu.Lock()
		err := m.usable()
		if err == nil {
			err = m.leasedError()
		}
		var underWay *load
		if err == nil {
			m.policy.Sleep()
			s.trace.note(func(w *trace.Writer) { w.Sleep(m.name) })
			s.shareRAM()
			underWay = s.abandonLoads(func(l *load) bool { return l.block.model == m })
		}
		s.mu.Unlock()
		if underWay == nil {
			return err
		}
		if err := underWay.wait(ctx); err != nil {
			return err
		}
	}
}

// readIntoRAM reads from the files, since weights never change and the link is better left to others.
func (m *Model) readIntoRAM(ctx context.Context) error {
	s := m.store
	s.mu.Lock()
	if err := m.usable(); err != nil {
		s.mu.Unlock()
		return err
	}
	var reads []*read
	room := s.shares.cache
	for i := range m.blocks {
		b := &m.blocks[i]
		if b.pins > 0 {
			continue
		}
		c := b.cargo()
		if room -= ramcache.Cost(c.room); room < 0 || !s.cachesInRAM() {
			break
		}
		if b.entry == nil && !s.ram.Has(b.keyOf(c)) && s.mayHold(c, pipeline.ChunkFor(s.counters.RAM.Budget())) {
			s.fill(b, c, s.ram.Take, s.pipe.NewTurn(false))
			b.read = 0 // no lease's doing
		}
		if b.reading != nil {
			reads = append(reads, b.reading)
		}
	}
	s.mu.Unlock()
	again := false
	for _, r := range reads {
		switch err := r.wait(ctx); {
		case lostPacking(err):
			again = true // those blocks are raw now
		case err != nil && !errors.Is(err, errAbandoned):
			return err
		}
	}
	if again {
		return m.readIntoRAM(ctx)
	}
	return nil
}

// Wake brings the model to the top tier, and returns when it is there. Dense
// groups come back at the addresses they had. If it does not all fit beside
// what is leased and pinned, the dense groups come first, in order.
func (m *Model) Wake(ctx context.Context) error {
	return m.store.placer.wake(ctx, m)
}

func (s local) wake(ctx context.Context, m *Model) error {
	if len(m.fitting()) < len(m.groups) {
		s.awaitKept(ctx)
	}
	return m.bringUp(ctx, m.fitting())
}

// fitting returns as many groups as fit beside what is leased and pinned, the dense ones first.
func (m *Model) fitting() (names []string) {
	s := m.store
	s.mu.Lock()
	defer s.mu.Unlock()
	leases := s.leases()
	var all []*group
	for _, experts := range []bool{false, true} {
		for i := range m.groups {
			if m.groups[i].Expert == experts {
				all = append(all, &m.groups[i])
			}
		}
	}
	tooMany := sort.Search(len(all)+1, func(n int) bool {
		first := &Lease{model: m}
		for _, g := range all[:n] {
			first.groups = append(first.groups, g.policy)
		}
		return s.footprint(append(leases, first)...) > s.room()
	})
	for _, g := range all[:max(tooMany-1, 0)] {
		names = append(names, g.Name)
	}
	return names
}

// warm is Wake for chosen groups.
func (m *Model) warm(ctx context.Context, groups ...string) error {
	if len(groups) == 0 {
		return m.Wake(ctx)
	}
	return m.bringUp(ctx, groups)
}

func (m *Model) bringUp(ctx context.Context, groups []string) error {
	return m.whileLoaded(ctx, groups, func(l *Lease) error {
		m.store.trace.note(func(w *trace.Writer) { w.Wake(m.name, namesOf(l.groups)) })
		return nil
	})
}
