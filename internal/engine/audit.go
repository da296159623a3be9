package engine

import (
	"errors"
	"fmt"
)

// Audit recounts the ledgers of an engine that may be in use, from its leases and blocks. Tests call it after each step.
func (e *Engine) Audit() (err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	expect := func(what string, got, want int64) {
		if got != want {
			err = errors.Join(err, fmt.Errorf("the ledger has %d for %s, and a recount %d", got, what, want))
		}
	}
	leases := map[*block]int64{}
	for _, l := range e.leases() {
		for g := range l.each {
			for _, b := range g.blocks {
				leases[b]++
				if q := l.consumer.quota; q != nil && q.blocks[b].leases == 0 {
					err = errors.Join(err, fmt.Errorf("%s is not charged to its quota", l))
				}
			}
		}
	}
	var leased, pinned int64
	owned := map[*quota]int64{}
	for _, p := range e.placements {
		if p.counters == nil {
			continue
		}
		var resident int64
		for i := range p.blocks {
			b := &p.blocks[i]
			expect("a block's leases", int64(b.leases), leases[b])
			owned[b.owner] += b.policy.Bytes()
			if b.leases > 0 {
				leased += b.policy.Bytes()
			}
			if b.pins > 0 {
				pinned += b.policy.Bytes()
			}
			if b.filled {
				resident += b.onHost().Len()
			} else if b.pins > 0 {
				err = errors.Join(err, fmt.Errorf("a pinned block of %s is not resident", p.name))
			}
		}
		for _, r := range e.reservations {
			if r.owner == p && r.filled {
				resident += r.tenant.Holdings().Resident
			}
		}
		if p.reservation == nil {
			expect("the resident bytes of "+p.name, p.counters.Resident.Load(), resident)
		}
	}
	expect("leased bytes", e.top.Leased.Load(), leased)
	expect("pinned bytes", e.top.Pinned.Load(), pinned)
	for _, a := range e.accounts {
		if q := a.quota; q != nil {
			var held int64
			for b := range q.blocks {
				held += b.policy.Bytes()
			}
			expect("what a client holds", q.held, held)
			expect("what a client holds within its quota", q.held, min(held, q.limit))
			expect("a client's resident bytes", q.resident, owned[q])
		}
	}
	if used := e.top.Used(); pinned > used || len(leases) == 0 && len(e.loads) == 0 && used > e.top.Budget() {
		err = errors.Join(err, fmt.Errorf("%d bytes are used, with %d leased and %d pinned, of a budget of %d", used, leased, pinned, e.top.Budget()))
	}
	return err
}
