// Package ramplan divides a RAM budget among the policy's plan, the staging ring
// and the cache. A store and a forecast of it go by the same division.
package ramplan

import (
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// PolicyBudget returns what a store's policy may plan with. A staging chunk
// stays out of the plan, and so does all of RAM where that is the device's memory.
func PolicyBudget(device vram.Info, top, ram int64) prefetch.Budget {
	if device.Integrated {
		return prefetch.Budget{Top: top}
	}
	return prefetch.Budget{Top: top, RAM: ram - pipeline.ChunkFor(ram)}
}

// Claims is a RAM budget and what a policy's plan wants of it. Equal claims have equal shares.
type Claims struct {
	Budget, Kept, ReadAhead int64
	Roomy                   bool
}

// ClaimsOf returns the policy's present claims on a budget.
func ClaimsOf(p *prefetch.Policy, budget int64) Claims {
	kept, readAhead := p.PlannedRAM()
	return Claims{budget, kept, readAhead, p.Roomy()}
}

// Shares divides what the plan does not keep between the staging ring and the
// cache. If they overdrew, they would keep unpinning each other's buffers.
func (c Claims) Shares() (ring, cache int64) {
	rest := c.Budget - c.Kept
	if c.Roomy { // only sleeping models want the cache, and they leave the ring idle
		ring = pipeline.RingFor(rest, c.Budget)
		return ring, rest - min(ring, rest/8)
	}
	ring = pipeline.RingFor(rest/3, c.Budget)
	return ring, max(rest-c.ReadAhead-ring, 0)
}
