package engine

import (
	"context"
	"sort"

	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/stats"
)

// Sleep implements [backend.Placement].
func (p *Placement) Sleep(ctx context.Context, to stats.Tier) error {
	e := p.engine
	if err := e.enter(); err != nil {
		return err
	}
	defer e.calls.Done()
	if to == e.topTier {
		return nil
	}
	e.Recall(ctx)
	if err := p.leaveTop(ctx); err != nil {
		return err
	}
	if err := e.trim(ctx); err != nil || e.topTier == stats.RAM {
		return err
	}
	if to == stats.NVMe {
		p.tenancy.Uncache()
		return nil
	}
	var unpinned []int
	e.mu.Lock()
	blocks := p.blocks
	e.mu.Unlock()
	e.inBatches(len(blocks), func(i int) {
		if blocks[i].pins == 0 {
			unpinned = append(unpinned, blocks[i].index)
		}
	})
	return p.tenancy.Park(ctx, unpinned)
}

// leaveTop evicts the model, waiting out the loads that it has under way.
func (p *Placement) leaveTop(ctx context.Context) error {
	e := p.engine
	for {
		e.mu.Lock()
		err := p.usable()
		if err == nil {
			err = p.leasedError()
		}
		var underWay *load
		if err == nil {
			p.policy.Sleep()
			e.trace.note(func(w *trace.Writer) { w.Sleep(p.name) })
			e.fileClaims()
			underWay = e.abandonLoads(func(l *load) bool { return l.block.placement == p })
		}
		e.mu.Unlock()
		if underWay == nil {
			return err
		}
		if err := underWay.wait(ctx); err != nil {
			return err
		}
	}
}

// Wake implements [backend.Placement]. With no groups named, it brings up as many as fit.
func (p *Placement) Wake(ctx context.Context, groups []int) error { return p.wake(ctx, nil, groups) }

func (p *Placement) wake(ctx context.Context, q *quota, groups []int) error {
	if len(groups) == 0 {
		if groups = p.fitting(q); len(groups) < len(p.groups) {
			p.engine.Recall(ctx)
			groups = p.fitting(q)
		}
	}
	return p.whileLoaded(ctx, q, groups, func(l *Lease) error {
		p.engine.trace.note(func(w *trace.Writer) { w.Wake(p.name, l.names()) })
		return nil
	})
}

// fitting returns as many groups as fit beside what is leased and pinned, the dense ones first.
func (p *Placement) fitting(q *quota) (all []int) {
	for _, experts := range []bool{false, true} {
		for i := range p.manifest.Groups {
			if p.manifest.Groups[i].Expert == experts {
				all = append(all, i)
			}
		}
	}
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	leases := e.leases()
	tooMany := sort.Search(len(all)+1, func(n int) bool {
		first := &Lease{placement: p, groups: p.appendGroups(nil, all[:n])}
		return e.footprint(append(leases, first)...) > e.room() || q != nil && !q.fits(first)
	})
	return all[:max(tooMany-1, 0)]
}
