package engine

import (
	"os"

	"github.com/tierstore/tierstore/vram"
)

// OnRecall says whom to tell that a lent slab is wanted back, as [vram.Pool.OnRecall] does.
func (e *Engine) OnRecall(recall func(slab uint64)) { e.pool.OnRecall(recall) }

// Locate returns where the blocks of each group lie.
func (l *Lease) Locate() (where []vram.Location) {
	for g := range l.each {
		for _, memory := range g.memory {
			where = append(where, l.consumer.engine.pool.Locate(memory))
		}
	}
	return where
}

// Lend exports those of the lease's slabs that are wanted, and strikes them off. The lease must not end meanwhile.
func (l *Lease) Lend(wanted map[uint64]bool, lent func(vram.Loan, *os.File)) error {
	pool := l.consumer.engine.pool
	for g := range l.each {
		for _, memory := range g.memory {
			if slab := pool.Locate(memory).Slab; wanted[slab] {
				delete(wanted, slab)
				loan, file, err := pool.Lend(memory)
				if err != nil {
					return err
				}
				lent(loan, file)
			}
		}
	}
	return nil
}

// Returned undoes one loan of a slab.
func (e *Engine) Returned(slab uint64) {
	if e.pool.Returned(slab) { // whoever wanted the memory may have given up
		e.mu.Lock()
		defer e.mu.Unlock()
		e.reapInBackground()
	}
}

// CountHits counts acquires that a client served from leases that it kept.
func (p *Placement) CountHits(n int64) { p.counters.Hit(p.engine.topTier, n) }

// EverUsed reports whether anybody has wanted more of the model than its headers.
func (p *Placement) EverUsed() bool {
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	return p.policy == nil || p.policy.EverUsed()
}
