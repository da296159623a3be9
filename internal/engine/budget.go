package engine

import (
	"context"
	"fmt"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// EnablePacking sets scratch bytes of the budget aside for decoding. It precedes any other call.
func (e *Engine) EnablePacking(scratch int64) error {
	if err := e.pool.SetAside(scratch); err != nil {
		return fmt.Errorf("%w: packing needs %d bytes of the %s budget for decoding; raise it, or do without", errs.ErrArgument, scratch, e.topTier)
	}
	e.scratch = scratch
	e.policy.RAMCost = func(b *prefetch.Block) int64 { return b.Ref.(*block).onHost().Cost() }
	e.policy.SetBudget(e.policyBudget())
	return e.port.EnableDecoding(scratch)
}

// Scratch implements [backend.Backend].
func (e *Engine) Scratch() int64 { return e.scratch }

// Budget implements [backend.Backend].
func (e *Engine) Budget(context.Context) (int64, error) { return e.top.Budget(), nil }

// SetVRAM implements [backend.Backend].
func (e *Engine) SetVRAM(ctx context.Context, budget int64) error {
	if err := e.enter(); err != nil {
		return err
	}
	defer e.calls.Done()
	if err := settings.CheckVRAM(e.dev, budget); err != nil || e.topTier != stats.VRAM {
		return err
	}
	return e.setTop(ctx, budget)
}

// SetRAM implements [backend.Backend].
func (e *Engine) SetRAM(ctx context.Context, budget int64) error {
	if err := e.enter(); err != nil {
		return err
	}
	defer e.calls.Done()
	if err := settings.CheckRAM(budget); err != nil {
		return err
	}
	if e.topTier == stats.RAM {
		return e.setTop(ctx, budget)
	}
	e.makeWay()
	return e.port.SetBudget(budget)
}

func (e *Engine) setTop(ctx context.Context, budget int64) error {
	if budget < e.top.Used() {
		e.Recall(ctx)
	} else if budget != e.top.Budget() {
		e.makeWay() // for a schedule that uses the room
	}
	e.mu.Lock()
	if needed := e.footprint() + e.scratch; needed > budget {
		defer e.mu.Unlock()
		return e.tooLarge("what is pinned, with packing's scratch memory if that is on,", budget, needed)
	}
	e.top.SetBudget(budget)
	e.cramp(func(p *Placement) bool { return !p.cut.AtEase(e.room()) })
	e.policy.SetBudget(e.policyBudget())
	e.fileClaims()
	for e.serve(); e.top.Free() < 0; e.serve() {
		underWay := e.abandonLoads(func(l *load) bool { return l.wanted == 0 })
		if underWay == nil {
			break
		}
		e.mu.Unlock()
		if err := underWay.wait(ctx); err != nil {
			return err
		}
		e.mu.Lock()
	}
	var leased error
	if over := -e.top.Free(); over > 0 {
		leased = errs.Leased(fmt.Sprintf("%s over the new budget of %s", size.Format(over), size.Format(e.top.Budget())), describe(e.leases()))
	}
	e.mu.Unlock()
	if err := e.pool.Reap(ctx); err != nil {
		return err
	}
	return leased
}

// room returns what the top tier has for blocks. Like the rest of this file, it is called with e.mu held.
func (e *Engine) room() int64 { return e.top.Budget() - e.scratch }

// drain evicts down to a budget that has shrunk.
func (e *Engine) drain() {
	if e.top.Free() >= 0 {
		return
	}
	for e.pool.Shed(e.top.Budget()); e.top.Free() < 0 && e.policy.EvictOne(); {
		continue
	}
	e.reapInBackground()
}

func (e *Engine) reapInBackground() {
	if !e.closed {
		e.calls.Go(func() {
			if err := e.pool.Reap(e.ctx); err != nil && e.ctx.Err() == nil {
				e.log.Warn("returning memory to the driver", "error", err)
			}
		})
	}
}

func (e *Engine) leastBudget(blocks int64) int64 {
	return pipeline.LeastBudget(blocks, e.scratch, e.dev.Info().Granule)
}

// footprint returns the least budget that holds the leases beside the pins.
func (e *Engine) footprint(leases ...*Lease) int64 {
	return e.footprintOf(leases, func(_ *Placement, g *group) []*block { return g.blocks })
}

// leastFootprint is footprint once the models have left their wide blocks.
func (e *Engine) leastFootprint(leases ...*Lease) int64 {
	return e.footprintOf(leases, (*Placement).leastBlocks)
}

func (e *Engine) footprintOf(leases []*Lease, blocks func(*Placement, *group) []*block) int64 {
	var pinned, leased []*vram.Block
	for b := range e.pinned {
		pinned = append(pinned, b.memory)
	}
	seen := map[*block]bool{}
	for _, l := range leases {
		for g := range l.each {
			for _, b := range blocks(l.placement, g) {
				if b.pins == 0 && !seen[b] {
					seen[b], leased = true, append(leased, b.memory)
				}
			}
		}
	}
	return e.pool.FootprintBeside(pinned, leased)
}

func (e *Engine) policyBudget() prefetch.Budget {
	return prefetch.Budget{Top: e.room(), RAM: e.allowance}
}

// followAllowance has the policy plan with what the host now allows it of RAM.
func (e *Engine) followAllowance() {
	allowance := e.port.Allowance()
	if e.alive.Err() != nil {
		allowance = 0
	}
	if allowance != e.allowance {
		e.allowance = allowance
		e.policy.SetBudget(e.policyBudget())
	}
}

// fileClaims tells the host what the plan wants of RAM, if that has changed.
func (e *Engine) fileClaims() {
	claims := ramplan.ClaimsOf(e.policy, 0)
	if claims.Roomy = claims.Roomy || e.alive.Err() != nil; claims != e.claims {
		e.claims = claims
		e.port.Claim(claims)
	}
}

// followHost is how the host reaches an engine. The host's lock is not held.
func (e *Engine) followHost() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.port.Overdrawn() {
		e.oustAll(nil)
	}
	e.followAllowance()
	e.fileClaims()
}
