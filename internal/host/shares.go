package host

import (
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/ramcache"
)

// shares is how the RAM budget is divided.
type shares struct {
	claims      ramplan.Claims // that the shares were worked out for
	ring, cache int64
	held        int64 // by entries' references
}

// Allowance returns the RAM that the port's engine may plan with.
func (p *Port) Allowance() int64 { return p.allowance.Load() }

// OnShrink says whom to tell when the engine's plan has to change at once. It precedes any other call.
func (p *Port) OnShrink(follow func()) { p.follow = follow }

// Claim files what the engine's plan wants of RAM.
func (p *Port) Claim(claims ramplan.Claims) {
	h := p.host
	h.mu.Lock()
	defer h.mu.Unlock()
	p.claims = claims
	h.divide()
	for _, other := range h.Ports {
		if other.claims.Kept+other.claims.ReadAhead > other.Allowance() { // an idle engine would never look
			h.work.Go(other.follow)
		}
	}
}

// SetBudget changes the budget of a RAM tier, and returns when every engine has followed it.
func (p *Port) SetBudget(budget int64) (err error) {
	h := p.host
	p.Paused(func() {
		h.mu.Lock()
		if err = h.checkBudget(budget); err == nil {
			h.budget.SetBudget(budget)
			h.divide()
		}
		if h.mu.Unlock(); err != nil {
			return
		}
		for _, each := range h.Ports {
			each.follow()
		}
		h.ram.SetBudget(budget) // which evicts what the new plans have let go of
	})
	return err
}

// divide brings the allowances, the ring and the cache up to date with the claims.
//
// An engine may plan with all that the others keep nothing else in, so those that
// stream the same blocks each get the whole budget. It gets an equal share in any case.
func (h *Host) divide() {
	if h.ram == nil {
		return
	}
	all, contenders := ramplan.Claims{Budget: h.budget.Budget(), Roomy: true}, int64(0)
	for _, p := range h.Ports {
		if all.ReadAhead += p.claims.ReadAhead; !p.claims.Roomy {
			all.Roomy, contenders = false, contenders+1
		}
	}
	var own []int64
	all.Kept, own = h.kept()
	room := max(ramplan.PolicyBudget(h.Ports[0].Info(), 0, all.Budget).RAM-h.reserved.all, 0)
	for i, p := range h.Ports {
		others, among := all.Kept-own[i]+all.ReadAhead-p.claims.ReadAhead, contenders
		if p.claims.Roomy {
			among++
		}
		p.allowance.Store(max(room-others, room/among))
	}
	if all.Kept += h.reserved.all; all != h.shares.claims {
		h.shares.claims = all
		h.shares.ring, h.shares.cache = all.Shares()
		h.Ports[0].SetRing(h.shares.ring)
		h.ram.SetShare(h.shares.cache)
	}
}

// kept returns what the plans keep in RAM between them, and each by itself.
func (h *Host) kept() (all int64, own []int64) {
	if len(h.Ports) == 1 {
		all = h.Ports[0].claims.Kept
		return all, []int64{all}
	}
	seen, own := map[*entry]bool{}, make([]int64, len(h.Ports))
	for i, p := range h.Ports {
		for e := range p.keeps {
			if own[i] += e.planned; !seen[e] {
				seen[e], all = true, all+e.planned
			}
		}
	}
	return all, own
}

// mayHold keeps references from filling the budget: staging would wait for them for ever.
func (h *Host) mayHold(c cargo, staging int64) bool {
	return h.shares.held+h.reserved.all+ramcache.Cost(c.room)+staging <= h.budget.Budget()
}
