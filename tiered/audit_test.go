package tiered

import (
	"errors"
	"fmt"
)

// Audit recounts the ledgers of a store that may be in use, from its leases and blocks.
func (s *Store) Audit() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	expect := func(what string, got, want int64) {
		if got != want {
			err = errors.Join(err, fmt.Errorf("the ledger has %d for %s, and a recount %d", got, what, want))
		}
	}
	leases := map[*block]int64{}
	for _, c := range s.consumers {
		for _, l := range c.leases {
			for g := range l.each {
				for _, b := range g.blocks {
					leases[b]++
				}
			}
		}
	}
	var leased, pinned int64
	for _, m := range s.models {
		var resident int64
		for i := range m.blocks {
			b := &m.blocks[i]
			expect("a block's leases", int64(b.leases), leases[b])
			if b.leases > 0 {
				leased += b.policy.Bytes()
			}
			if b.pins > 0 {
				pinned += b.policy.Bytes()
			}
			if b.filled {
				resident += b.source.Len()
			} else if b.pins > 0 {
				err = errors.Join(err, fmt.Errorf("a pinned block of %s is not resident", m.name))
			}
		}
		expect("the resident bytes of "+m.name, m.counters.Resident.Load(), resident)
	}
	expect("leased bytes", s.top.Leased.Load(), leased)
	expect("pinned bytes", s.top.Pinned.Load(), pinned)
	if used := s.top.Used(); pinned > used || len(leases) == 0 && len(s.loads) == 0 && used > s.top.Budget() {
		err = errors.Join(err, fmt.Errorf("%d bytes are used, with %d leased and %d pinned, of a budget of %d", used, leased, pinned, s.top.Budget()))
	}
	return err
}
