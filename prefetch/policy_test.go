package prefetch_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/tierstore/tierstore/prefetch"
)

const mib = 1 << 20

// uploads returns the bytes uploaded while do runs.
func (r *rig) uploads(do func()) int64 {
	before := r.uploaded
	do()
	return r.uploaded - before
}

// layers adds a model of n groups of one block, of size 1.
func (r *rig) layers(n int) []*prefetch.Group {
	_, groups := r.model(1, repeat(n, 1)...)
	return groups
}

func (r *rig) experts(n int) (groups []*prefetch.Group) {
	m := r.policy.AddModel()
	for range n {
		blocks := []*prefetch.Block{m.AddBlock(1)}
		g := m.AddGroup(blocks, true)
		groups, r.members[g] = append(groups, g), blocks
	}
	return groups
}

func (r *rig) resident(groups ...*prefetch.Group) (n int) {
	for _, g := range groups {
		if !slices.ContainsFunc(r.members[g], func(b *prefetch.Block) bool { return !b.Resident() }) {
			n++
		}
	}
	return n
}

func atMost[T int | int64 | float64](t *testing.T, what string, got, limit T) {
	t.Helper()
	if got > limit {
		t.Errorf("%s: %v, want at most %v", what, got, limit)
	}
}

// llama has the reference model's groups.
func llama() (sizes []int64, total int64) {
	sizes = slices.Concat([]int64{250 * mib}, repeat(16, 416*mib+16384), []int64{8192, 250 * mib})
	for _, n := range sizes {
		total += n
	}
	return sizes, total
}

func TestACycleUploadsLittleMoreThanItsShortfall(t *testing.T) {
	const layer = 100 * mib
	for _, ends := range []int64{0, layer / 2, 5 * layer} {
		for percent := int64(25); percent < 100; percent += 9 {
			sizes := repeat(40, layer)
			if ends > 0 {
				sizes = slices.Concat([]int64{ends}, sizes, []int64{ends})
			}
			total := 40*layer + 2*ends
			r := newRig(total*percent/100, 0)
			_, groups := r.model(8*mib, sizes...)
			r.passes(2, 0, groups)
			for range 3 {
				atMost(t, fmt.Sprintf("ends of %d MiB, %d%% fits", ends/mib, percent), r.passes(1, 0, groups), total-r.budget+3*layer)
			}
		}
	}
}

func TestUploadsHideBehindCompute(t *testing.T) {
	sizes, total := llama()
	for _, percent := range []int64{25, 50, 75} {
		for _, multiple := range []float64{0.25, 1, 2} {
			r := newRig(total*percent/100, 0)
			_, groups := r.model(32*mib, sizes...)
			link := float64(r.passes(3, 0, groups))
			compute := multiple * link / float64(len(groups))
			r.passes(1, compute, groups)
			began := r.stream
			r.passes(4, compute, groups)
			atMost(t, fmt.Sprintf("%d%% fits, compute %g of link: time over the limit", percent, multiple),
				(r.stream-began)/4/(max(multiple, 1)*link), 1.08)
		}
	}
}

func TestShortRAMHoldsOnlyWhatIsStreamed(t *testing.T) {
	const layer, total = 64, 50 * 64
	for top := int64(2 * layer); top < total; top += 7 * layer {
		for _, shortfall := range []int64{-7 * layer, 0, 5 * layer} {
			r := newRig(top, max(total-top-shortfall, 1))
			_, groups := r.model(8, repeat(50, layer)...)
			r.passes(2, 0, groups)
			before := r.read
			r.passes(3, 0, groups)
			atMost(t, fmt.Sprintf("top %d, short by %d: read in a pass", top, shortfall), (r.read-before)/3, shortfall+7*layer)
		}
	}
}

func TestAnIdleModelMakesWayAtOnce(t *testing.T) {
	r := newRig(32, 0)
	a, b := r.layers(32), r.layers(32)
	for swap := range 6 {
		next := [][]*prefetch.Group{a, b}[swap%2]
		atMost(t, fmt.Sprint("swap ", swap), r.uploads(func() { r.passes(10, 0, next) }), 32+32/2)
		if got := r.passes(1, 0, next); got != 0 {
			t.Errorf("swap %d: a model that fits still uploads %d a pass", swap, got)
		}
	}
}

func TestModelsInTurnDoNotThrash(t *testing.T) {
	r := newRig(48, 0)
	var all []*prefetch.Group
	for range 10 {
		all = append(all, r.layers(16)...)
	}
	atMost(t, "a round", r.passes(5, 0, all), 160-48+3)
}

func TestModelsInShortBurstsLoadOnceABurst(t *testing.T) {
	r := newRig(48, 0)
	var models [][]*prefetch.Group
	for range 10 {
		models = append(models, r.layers(16))
	}
	for round := range 10 {
		atMost(t, fmt.Sprint("round ", round), r.uploads(func() {
			for _, m := range models {
				r.passes(3, 0, m)
			}
		}), 10*(16+3))
	}
}

func TestMicroBatchesAreOneStep(t *testing.T) {
	r := newRig(30, 0)
	var twice []*prefetch.Group
	for _, g := range r.layers(60) {
		twice = append(twice, g, g)
	}
	atMost(t, "a pass", r.passes(4, 0, twice), 60-30+3)
}

func TestAChangeOfOrderIsFollowed(t *testing.T) {
	r := newRig(30, 0)
	groups := r.layers(60)
	r.passes(10, 0, groups)

	rand.New(rand.NewPCG(1, 1)).Shuffle(len(groups), func(i, j int) { groups[i], groups[j] = groups[j], groups[i] })
	atMost(t, "shuffled", r.passes(5, 0, groups), 60-30+3)
	r.late = 0
	r.passes(1, 10, groups)
	atMost(t, "late in a pass", r.late, 1)

	atMost(t, "with layers left out", r.passes(5, 0, groups[:40]), 40-30+3)
}

func TestInnerCyclesStayResident(t *testing.T) {
	for name, repeats := range map[string]func(round int) int{
		"twice":  func(int) int { return 2 },
		"steady": func(int) int { return 5 },
		"varied": func(round int) int { return 2 + round*7%5 },
		"long":   func(round int) int { return 20 + round*7%30 },
	} {
		for _, sameModel := range []bool{false, true} {
			r := newRig(30, 0)
			outer, inner := r.layers(48), r.layers(12)
			if sameModel {
				all := r.layers(60)
				outer, inner = all[:48], all[48:]
			}
			rounds := func(from, to int) {
				for round := from; round < to; round++ {
					r.passes(1, 0, outer)
					r.passes(repeats(round), 0, inner)
				}
			}
			rounds(0, 5)
			atMost(t, fmt.Sprint(name, ", in one model: ", sameModel), r.uploads(func() { rounds(5, 25) })/20, 60-30+4)
		}
	}
}

func TestTwoConsumersShareOneResidentPart(t *testing.T) {
	r := newRig(30, 0)
	groups := r.layers(60)
	cursors := []*prefetch.Cursor{r.cursor, r.policy.NewCursor(r)}
	place, random := []int{0, 25}, rand.New(rand.NewPCG(2, 2))
	steps := func(n int) {
		for range n {
			i := random.IntN(2)
			r.cursor = cursors[i]
			r.use(0, groups[place[i]%60])
			place[i]++
		}
	}
	steps(600)
	atMost(t, "a pass", r.uploads(func() { steps(6000) })/100, 60-30+6)
}

func TestExpertsAreKeptByRecentFrequency(t *testing.T) {
	r := newRig(12, 0)
	experts, random := r.experts(200), rand.New(rand.NewPCG(3, 3))
	for _, hot := range [][]*prefetch.Group{experts[:8], experts[8:16]} {
		for token := range 100 {
			r.use(0, hot[token%2*4:][:4]...)
			r.use(0, experts[16+random.IntN(90)], experts[106+random.IntN(90)])
		}
		if got := r.resident(hot...); got != len(hot) {
			t.Errorf("%d of %d hot experts are resident", got, len(hot))
		}
	}
	atMost(t, "uploads, none of them a guess", r.uploaded, 2*(2*100+40))
}

func TestExpertsThatAreAllChosenKeepAPartResident(t *testing.T) {
	for _, together := range []int{1, 8} {
		r := newRig(200, 0)
		experts := r.experts(400)
		pass := func() {
			for wave := range slices.Chunk(experts, together) {
				r.use(0, wave...)
			}
		}
		pass()
		before := r.uploaded
		for range 30 {
			pass()
		}
		atMost(t, fmt.Sprint("a mean pass in waves of ", together), (r.uploaded-before)/30, 400-200+int64(together)+2)
	}
}

func TestLayersBetweenExpertsStayACycle(t *testing.T) {
	for _, labelled := range []bool{true, false} {
		r := newRig(100, 0)
		dense, experts, random := r.layers(16), r.experts(16*32), rand.New(rand.NewPCG(4, 4))
		if !labelled {
			experts = r.layers(16 * 32)
		}
		for token := range 50 {
			for i, layer := range dense {
				if token > 0 && r.resident(layer) == 0 {
					t.Fatalf("labelled %t: layer %d was evicted for an expert", labelled, i)
				}
				r.use(0, layer)
				var chosen []*prefetch.Group
				for _, e := range random.Perm(32)[:4] {
					chosen = append(chosen, experts[i*32+e])
				}
				r.use(0, chosen...)
			}
		}
		atMost(t, fmt.Sprint("uploads, labelled ", labelled), r.uploaded, 50*16*4)
	}
}

func TestHintsAreFetchedAndLapse(t *testing.T) {
	r := newRig(10, 0)
	e := r.experts(20)
	hint := func(groups ...*prefetch.Group) {
		r.cursor.Hint(groups)
		r.cursor.Advance()
	}
	expect := func(when string, abandoned int) {
		t.Helper()
		if r.abandoned != abandoned {
			t.Errorf("%s: %d fetches dropped, want %d", when, r.abandoned, abandoned)
		}
		r.abandoned = 0
	}

	hint(e[0], e[1], e[2])
	if r.uploads(func() { r.use(0, e[0], e[1]) }) != 0 || r.uploaded != 3 {
		t.Errorf("a hint of three uploaded %d, and its acquire more", r.uploaded)
	}
	expect("while the hint is being used", 0)
	r.use(0, e[3])
	expect("after turning to something else", 1)

	hint(e[4])
	hint(e[5])
	r.use(0, e[5])
	expect("after skipping to a later hint", 1)

	hint(e[6], e[7])
	hint()
	expect("after withdrawing", 2)

	hint(e[8])
	for range 8 {
		r.use(0, e[3])
	}
	expect("after ignoring it", 1)
}

func TestPriorityDecidesWhoStaysButNotWhoRuns(t *testing.T) {
	r := newRig(24, 0)
	important, high := r.model(1, repeat(20, 1)...)
	low := r.layers(20)
	r.passes(2, 0, high)
	important.SetPriority(1)
	atMost(t, "the lower model's pass", r.passes(20, 0, low), 20)
	if got := r.resident(high...); got != 20 {
		t.Errorf("%d of the higher model's 20 layers stayed", got)
	}
	r.use(0, low...) // needs the higher model's room, and gets it
}

func TestOnlyPrioritiesInUseAreKept(t *testing.T) {
	r := newRig(4, 0)
	rising, groups := r.model(1, repeat(4, 1)...)
	neighbour, _ := r.model(1, 1)
	others := r.layers(4)
	r.passes(1, 0, groups)
	for priority := range 100 {
		rising.SetPriority(priority)
	}
	neighbour.SetPriority(99)
	neighbour.Remove()
	if got := r.policy.Levels(); got != 2 {
		t.Errorf("%d levels for two priorities", got)
	}
	r.use(0, others...) // the blocks that changed level can still be evicted
	rising.Remove()
	if got := r.policy.Levels(); got != 1 {
		t.Errorf("%d levels for one model", got)
	}
}

func TestAnAcquireThatDoesNotFitChangesNothing(t *testing.T) {
	r := newRig(4, 0)
	e := r.experts(8)
	r.use(0, e[0], e[1])
	if !r.cursor.Acquire(e[2:4]) || r.cursor.Acquire(e[4:7]) {
		t.Fatal("two must fit in four, and three more must not")
	}
	if r.uploaded != 4 || r.resident(e[:4]...) != 4 {
		t.Errorf("uploaded %d, with %d resident; want 4 and 4", r.uploaded, r.resident(e[:4]...))
	}
}

// counter is a top tier that costs nothing, so that a benchmark times the policy alone.
type counter struct{ room int64 }

func (c *counter) Evict(*prefetch.Block)                        { c.room++ }
func (c *counter) Rehome(*prefetch.Block)                       {}
func (c *counter) Busy(*prefetch.Block) bool                    { return false }
func (c *counter) Fetch(*prefetch.Group, *prefetch.Block, bool) {}
func (c *counter) ReadAhead(*prefetch.Block) bool               { return true }
func (c *counter) Abandon(*prefetch.Block)                      {}

func (c *counter) Place(*prefetch.Block) bool {
	if c.room == 0 {
		return false
	}
	c.room--
	return true
}

// BenchmarkDecision times an acquire and its release with half the groups resident.
func BenchmarkDecision(b *testing.B) {
	for _, kind := range []string{"cycle", "experts"} {
		for _, n := range []int{3000, 30000} {
			b.Run(fmt.Sprintf("%s/%d", kind, n), func(b *testing.B) {
				top := &counter{room: int64(n / 2)}
				p := prefetch.New(prefetch.Budget{Top: top.room, RAM: top.room / 2}, top)
				m, cursor, random := p.AddModel(), p.NewCursor(top), rand.New(rand.NewPCG(5, 5))
				groups := make([]*prefetch.Group, n)
				for i := range groups {
					groups[i] = m.AddGroup([]*prefetch.Block{m.AddBlock(1)}, kind == "experts")
				}
				step := 0
				decide := func() {
					i := step % n
					if step++; kind == "experts" {
						i = random.IntN(n)
					}
					cursor.Acquire(groups[i : i+1])
					cursor.Advance()
					cursor.Release(groups[i : i+1])
					cursor.Advance()
				}
				for range 3 * n {
					decide()
				}
				for b.Loop() {
					decide()
				}
			})
		}
	}
}
