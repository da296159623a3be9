package forecast

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/internal/ramplan"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// dryStore is a store with one consumer, whose fetches end at once and move nothing.
type dryStore struct {
	models   Models
	scenario Scenario
	policy   *prefetch.Policy
	cursor   *prefetch.Cursor
	pool     *vram.Pool    // never bound, so it needs no device
	blocks   [][]*dryBlock // by model, as the groups are
	groups   [][]*prefetch.Group
	router   *rand.Rand
}

type dryBlock struct {
	model   *Model
	index   int // in its layout
	policy  *prefetch.Block
	memory  *vram.Block
	fetches int
	evicted bool // ever
}

func (b *dryBlock) placed() *layout.Block { return &b.model.layout.Blocks[b.index] }

func (ms Models) newDryStore(s Scenario) *dryStore {
	counters, room := stats.New(nil), ms[0].room(s)
	counters.VRAM.SetBudget(room)
	d := &dryStore{models: ms, scenario: s, pool: vram.NewPool(nil, &counters.VRAM, counters), router: rand.New(rand.NewPCG(1, 1))}
	d.policy = prefetch.New(ramplan.PolicyBudget(ms[0].device, room, s.RAM), d)
	for _, m := range ms {
		d.load(m)
	}
	d.policy.RAMCost = func(b *prefetch.Block) int64 { return blockOf(b).model.travelling(blockOf(b).index, b.Bytes()) }
	d.cursor = d.policy.NewCursor(d)
	return d
}

func (d *dryStore) load(m *Model) {
	_, declared, groups := declare.To(d.policy, m.layout)
	blocks := make([]*dryBlock, len(declared))
	for i, memory := range m.memory() {
		blocks[i] = &dryBlock{model: m, index: i, policy: declared[i], memory: memory}
		declared[i].Ref = blocks[i]
	}
	d.blocks, d.groups = append(d.blocks, blocks), append(d.groups, groups)
}

// run makes n passes, and leaves the count of their fetches in the blocks.
func (d *dryStore) run(ctx context.Context, n int) error {
	for _, b := range slices.Concat(d.blocks...) {
		b.fetches = 0
	}
	for range n {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		for i, m := range d.models {
			for _, s := range m.steps {
				if !d.take(s, d.groups[i][s.first:][:s.count]) {
					return fmt.Errorf("%s does not fit a budget of %s; give at least %s", m.layout.Groups[s.first].Name,
						size.Format(m.top(d.scenario)), size.FormatUp(d.models.LeastBudget()))
				}
			}
		}
	}
	return nil
}

// take acquires what one pass needs of a step's groups. Routed experts come together if they fit so.
func (d *dryStore) take(s step, groups []*prefetch.Group) bool {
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
