package forecast

import (
	"context"
	"fmt"
	"math/rand/v2"

	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// dryStore is a store with one consumer, whose fetches end at once and move nothing.
type dryStore struct {
	model    *Model
	scenario Scenario
	policy   *prefetch.Policy
	cursor   *prefetch.Cursor
	pool     *vram.Pool // never bound, so it needs no device
	blocks   []dryBlock
	groups   []*prefetch.Group
	router   *rand.Rand
}

type dryBlock struct {
	index   int // in the layout
	policy  *prefetch.Block
	memory  *vram.Block
	fetches int
	evicted bool // ever
}

func (m *Model) newDryStore(s Scenario) *dryStore {
	counters := stats.New(nil)
	counters.VRAM.SetBudget(m.room(s))
	d := &dryStore{
		model: m, scenario: s,
		pool:   vram.NewPool(nil, &counters.VRAM, counters),
		blocks: make([]dryBlock, len(m.layout.Blocks)),
		router: rand.New(rand.NewPCG(1, 1)),
	}
	d.policy = prefetch.New(ramplan.PolicyBudget(m.device, m.room(s), s.RAM), d)
	var blocks []*prefetch.Block
	_, blocks, d.groups = declare.To(d.policy, m.layout)
	for i, memory := range m.memory() {
		d.blocks[i], blocks[i].Ref = dryBlock{index: i, policy: blocks[i], memory: memory}, &d.blocks[i]
	}
	d.policy.RAMCost = func(b *prefetch.Block) int64 { return m.travelling(b.Ref.(*dryBlock).index, b.Bytes()) }
	d.cursor = d.policy.NewCursor(d)
	return d
}

// run makes n passes, and leaves the count of their fetches in the blocks.
func (d *dryStore) run(ctx context.Context, n int) error {
	for i := range d.blocks {
		d.blocks[i].fetches = 0
	}
	for range n {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		for _, s := range d.model.steps {
			if !d.take(s) {
				return fmt.Errorf("%s does not fit a budget of %s; give at least %s", d.model.layout.Groups[s.first].Name,
					size.Format(d.model.top(d.scenario)), size.FormatUp(d.model.LeastBudget()))
			}
		}
	}
	return nil
}

// take acquires what one pass needs of a step. Routed experts come together if they fit so.
func (d *dryStore) take(s step) bool {
	groups := d.groups[s.first:][:s.count]
	if k := min(d.scenario.ExpertsPerToken, s.count); s.routed && k > 0 {
		for i := range k {
			j := i + d.router.IntN(s.count-i)
			groups[i], groups[j] = groups[j], groups[i]
		}
		if groups = groups[:k]; d.lease(groups) {
			return true
		}
	}
	for i := range groups {
		if !d.lease(groups[i : i+1]) {
			return false
		}
	}
	return true
}

func (d *dryStore) lease(groups []*prefetch.Group) bool {
	if !d.cursor.Acquire(groups) {
		return false
	}
	d.cursor.Advance()
	d.cursor.Release(groups)
	d.cursor.Advance()
	return true
}

func blockOf(b *prefetch.Block) *dryBlock { return b.Ref.(*dryBlock) }

// The policy's Tiers and Fetcher.

func (d *dryStore) Place(b *prefetch.Block) bool                       { return d.pool.Take(blockOf(b).memory, nil) }
func (d *dryStore) Fetch(_ *prefetch.Group, b *prefetch.Block, _ bool) { blockOf(b).fetches++ }
func (d *dryStore) Busy(*prefetch.Block) bool                          { return false }
func (d *dryStore) ReadAhead(*prefetch.Block) bool                     { return true }
func (d *dryStore) Abandon(*prefetch.Block)                            {}
func (d *dryStore) Rehome(*prefetch.Block)                             {}

func (d *dryStore) Evict(b *prefetch.Block) {
	d.pool.Free(blockOf(b).memory)
	blockOf(b).evicted = true
}
