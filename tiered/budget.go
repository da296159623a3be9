package tiered

import (
	"context"
	"fmt"
	"strings"

	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Budget returns the budget of the tier that leases point into: VRAM, or RAM
// with the device none. It is cheap enough for every forward pass, unlike [Store.Stats].
func (s *Store) Budget(ctx context.Context) (int64, error) { return s.placer.budget(ctx) }

func (s local) budget(context.Context) (int64, error) { return s.top.Budget(), nil }

// SetVRAM changes the VRAM budget. When it returns nil, the driver has all that
// was over the budget back, for the engine to use.
//
// If leases hold more than the budget, it frees all else and names them in an
// [ErrLeased]. The budget stands even so, and the rest goes back as they are
// released. A budget that the pins do not fit gives an [ErrTooLarge] and changes nothing.
func (s *Store) SetVRAM(ctx context.Context, budget int64) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.calls.Done()
	return s.placer.setVRAM(ctx, budget)
}

func (s local) setVRAM(ctx context.Context, budget int64) error {
	if err := checkVRAM(s.dev, budget); err != nil || s.ram == nil {
		return err
	}
	return s.setTop(ctx, budget)
}

// SetRAM changes the RAM budget. What copies in flight hold over it goes back
// as they end. With the device none, it behaves as SetVRAM does with a GPU.
func (s *Store) SetRAM(ctx context.Context, budget int64) error {
	if err := s.enter(); err != nil {
		return err
	}
	defer s.calls.Done()
	if err := checkRAM(budget); err != nil {
		return err
	}
	return s.placer.setRAM(ctx, budget)
}

func (s local) setRAM(ctx context.Context, budget int64) error {
	if s.ram == nil {
		return s.setTop(ctx, budget)
	}
	s.pipe.Paused(func() {
		s.ram.SetBudget(budget)
		s.mu.Lock()
		s.policy.SetBudget(s.policyBudget())
		s.shareRAM()
		s.mu.Unlock()
		s.ram.SetBudget(budget) // again, for what the new plan let go of
	})
	return nil
}

func (s *Store) setTop(ctx context.Context, budget int64) error {
	if budget < s.top.Used() {
		s.awaitKept(ctx)
	}
	s.mu.Lock()
	if needed := s.footprint() + s.decodeScratch; needed > budget {
		defer s.mu.Unlock()
		return &TooLargeError{Tier: strings.ToUpper(s.topTier.String()), Budget: budget, Needed: needed, what: "what is pinned, with packing's scratch memory if that is on,", pinned: len(s.pinned) > 0}
	}
	s.top.SetBudget(budget)
	s.policy.SetBudget(s.policyBudget())
	s.shareRAM()
	for s.serve(); s.top.Free() < 0; s.serve() {
		underWay := s.abandonLoads(func(l *load) bool { return l.wanted == 0 })
		if underWay == nil {
			break
		}
		s.mu.Unlock()
		if err := underWay.wait(ctx); err != nil {
			return err
		}
		s.mu.Lock()
	}
	var leased error
	if over := -s.top.Free(); over > 0 {
		what := fmt.Sprintf("%s over the new budget of %s", size.Format(over), size.Format(s.top.Budget()))
		leased = s.leasedError(what, func(*Lease) bool { return true })
	}
	s.mu.Unlock()
	if err := s.pool.Reap(ctx); err != nil {
		return err
	}
	return leased
}

// room returns what the top tier has for blocks.
func (s *Store) room() int64 { return s.top.Budget() - s.decodeScratch }

// drain evicts down to a budget that has shrunk.
func (s *Store) drain() {
	if s.top.Free() >= 0 {
		return
	}
	for s.pool.Shed(s.top.Budget()); s.top.Free() < 0 && s.policy.EvictOne(); {
		continue
	}
	s.reapInBackground()
}

// reapInBackground is called with s.mu held.
func (s *Store) reapInBackground() {
	if !s.closed {
		s.calls.Go(func() {
			if err := s.pool.Reap(s.ctx); err != nil && s.ctx.Err() == nil {
				s.opts.Logger.Warn("returning memory to the driver", "error", err)
			}
		})
	}
}

func (s local) scratch() int64 { return s.decodeScratch }

// leastBudget returns the budget that a store like this one needs to hold so many bytes of blocks.
func (s *Store) leastBudget(blocks int64) int64 {
	scratch := s.placer.scratch()
	if scratch == 0 {
		return blocks
	}
	return max(pipeline.WithScratch(blocks, s.dev.Info().Granule), blocks+scratch)
}

// footprint returns the least budget that holds the leases beside the pins.
func (s *Store) footprint(leases ...*Lease) int64 {
	var pinned, leased []*vram.Block
	for b := range s.pinned {
		pinned = append(pinned, b.memory)
	}
	seen := map[*block]bool{}
	for _, l := range leases {
		for g := range l.each {
			for _, b := range g.blocks {
				if b.pins == 0 && !seen[b] {
					seen[b], leased = true, append(leased, b.memory)
				}
			}
		}
	}
	return s.pool.FootprintBeside(pinned, leased)
}

func (s *Store) policyBudget() prefetch.Budget {
	return ramplan.PolicyBudget(s.dev.Info(), s.room(), s.counters.RAM.Budget())
}

// ramShares is how the RAM budget is divided. It is guarded by Store.mu.
type ramShares struct {
	claims      ramplan.Claims // that the shares were worked out for
	ring, cache int64
	held        int64 // by blocks' references
}

// shareRAM brings the shares of staging and the cache up to date with the plan.
func (s *Store) shareRAM() {
	if s.ram == nil {
		return
	}
	claims := ramplan.ClaimsOf(s.policy, s.counters.RAM.Budget())
	if claims == s.shares.claims {
		return
	}
	s.shares.claims = claims
	s.shares.ring, s.shares.cache = claims.Shares()
	s.pipe.SetRing(s.shares.ring)
	s.ram.SetShare(s.shares.cache)
}
