package tiered_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// The tensors of an expert: one that packs, one of an odd size beside it, and a scale.
var expertTensors = []string{"a.weight", "b.weight", "c.mask", "d.scale"}

func expertTensor(l, e, i int) string {
	return fmt.Sprintf("%s.experts.%d.%s", layer(l), e, expertTensors[i])
}

// mixture has experts of about the given size.
func mixture(t *testing.T, layers, experts int, size int64) *fixture {
	return mixtureOf(t, codec.BF16, layers, experts, size)
}

func mixtureOf(t *testing.T, d codec.DType, layers, experts int, size int64) *fixture {
	f := &fixture{path: filepath.Join(t.TempDir(), "m.safetensors"), data: map[string][]byte{}}
	random, columns := rand.New(rand.NewPCG(3, 4)), int64(128/d.Width())
	normal := codectest.Weights(d, 1, int(size+1<<17)/d.Width())
	for n := range layers * experts {
		for i, tensor := range []synth.Tensor{
			{DType: d.String(), Shape: []int64{size / 256, columns}}, {DType: d.String(), Shape: []int64{size/256 + 1, columns}}, {DType: "U8", Shape: []int64{37}}, {DType: "F32"},
		} {
			tensor.Name = expertTensor(n/experts, n%experts, i)
			data := normal[d.Width()*random.IntN(1<<15):][:[]int64{size / 2, size/2 + 128, 37, 4}[i]]
			f.tensors, f.data[tensor.Name], f.bytes = append(f.tensors, tensor), data, f.bytes+int64(len(data))
		}
	}
	noError(t, synth.Write(f.path, f.tensors, func(i int, off int64, dst []byte) { copy(dst, f.data[f.tensors[i].Name][off:]) }))
	return f
}

// router drives a table, and checks the slots that it is given.
type router struct {
	*rig
	*tiered.ExpertTable
	layers  []tiered.TableSlots
	io, out *buffer // the choices and then their slots; a stack's row
}

const mostChoices = 1024

func (r *rig) table(opts tiered.TableOptions) *router {
	r.t.Helper()
	table, err := r.consumer.ExpertTable(r.t.Context(), r.model, opts)
	noError(r.t, err)
	r.t.Cleanup(func() { noError(r.t, table.Close()) })
	return &router{r, table, table.Layers(), newBuffer(r.t, r.dev, 8*mostChoices), newBuffer(r.t, r.dev, 4<<20)}
}

func (r *router) set(chosen []int) tiered.Choices {
	for i, e := range chosen {
		binary.LittleEndian.PutUint32(r.io.host[4*i:], uint32(e))
	}
	noError(r.t, errors.Join(r.dev.Upload(r.stream, r.io.ptr, r.io.host), r.dev.Sync(r.stream)))
	return tiered.Choices{Experts: r.io.ptr, Count: len(chosen), Slots: r.io.ptr + 4*mostChoices}
}

// check compares each chosen expert that has a slot, and returns the slots.
func (r *router) check(l int, chosen []int) (slots []int) {
	r.t.Helper()
	noError(r.t, errors.Join(r.dev.Download(r.stream, r.io.host, r.io.ptr), r.dev.Sync(r.stream)))
	for i, e := range chosen {
		slot := int(int32(binary.LittleEndian.Uint32(r.io.host[4*(mostChoices+i):])))
		if slots = append(slots, slot); slot < 0 || slices.Index(chosen, e) < i && slots[slices.Index(chosen, e)] == slot {
			continue
		}
		var got vram.Ptr
		var want []byte
		for _, stack := range r.layers[l].Stacks {
			bytes := stack.Bytes / stack.Shape[0]
			noError(r.t, r.dev.Compute(r.stream, time.Microsecond, r.out.ptr+got, stack.Ptr+vram.Ptr(int64(slot)*bytes), bytes))
			got += vram.Ptr(bytes)
		}
		for i := range expertTensors {
			want = append(want, r.data[expertTensor(l, e, i)]...)
		}
		noError(r.t, r.out.expect(r.stream, want))
	}
	return slots
}

// route fetches in waves, of which exactly one must have each expert.
func (r *router) route(l int, chosen ...int) (slots []int) {
	r.t.Helper()
	choices, times := r.set(chosen), make([]int, len(chosen))
	for wave := range r.Waves(l, len(chosen)) {
		noError(r.t, r.Fetch(r.stream, l, wave, choices))
		slots = r.check(l, chosen)
		for i, slot := range slots {
			times[i] += min(slot+1, 1)
		}
	}
	for i, e := range chosen {
		if valid := 0 <= e && e < r.layers[l].Experts; valid != (times[i] == 1) || times[i] > 1 {
			r.t.Fatalf("choice %d of layer %d, expert %d, had a slot in %d waves", i, l, e, times[i])
		}
	}
	return slots
}

// sticky chooses four of so many, the low numbers most often.
func sticky(random *rand.Rand, experts int) (chosen []int) {
	for range 4 {
		chosen = append(chosen, random.IntN(1+random.IntN(1+random.IntN(experts))))
	}
	return chosen
}

func everyExpert(experts, times int) (chosen []int) {
	for n := range experts * times {
		chosen = append(chosen, n*7%experts)
	}
	return chosen
}

const tableLayers, tableExperts = 6, 16

// onTables runs a test on tables of so many slots' bytes, raw and packed.
func onTables(t *testing.T, test func(*testing.T, *router), slots ...int64) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		if strings.Contains(t.Name(), connected) {
			t.Skip("a connected store has no expert tables")
		}
		size := dev.Info().Granule/2 + 32<<10
		f := mixture(t, tableLayers, tableExperts, size)
		for _, n := range slots {
			for _, pack := range []bool{false, true} {
				t.Run(fmt.Sprintf("%d,pack=%v", n, pack), func(t *testing.T) {
					r := newRig(t, f, tiered.Options{Backend: dev, VRAM: 4 * f.bytes, RAM: 3 * f.bytes, Pack: pack, CacheDir: t.TempDir()})
					test(t, r.table(tiered.TableOptions{VRAM: n*size + dev.Info().Granule}))
				})
			}
		}
	})
}

func TestATableGivesEachChoiceItsExpert(t *testing.T) {
	onTables(t, func(t *testing.T, r *router) {
		random := rand.New(rand.NewPCG(1, 1))
		for pass := range 8 {
			before := r.store.Stats()
			for l := range tableLayers {
				if pass%4 == 2 {
					r.route(l, everyExpert(tableExperts, 8)...)
				} else {
					r.route(l, append(sticky(random, tableExperts), -1)...)
				}
			}
			noError(t, errors.Join(r.Join(), r.dev.Graphs().Drain()))
			if s := r.store.Stats().Sub(before); s.ExpertMisses > tableLayers*tableExperts || s.NVMeBytes > 0 || s.ChoicesOutOfRange > 0 {
				t.Errorf("pass %d: %v", pass, s)
			}
		}
		noError(t, r.store.Audit())
	}, 3, 9, 20, 48, 80, 200)
}

func TestATableChoosesAsItsTwinDoes(t *testing.T) {
	onTables(t, func(t *testing.T, r *router) {
		held, raw := r.Status(), r.layers[0].Slots
		each := held.RawBytes / int64(raw)
		twin := prefetch.NewSlots(prefetch.SlotShape{Layers: tableLayers, Experts: tableExperts, Slots: raw, Cells: int(held.PackedBytes / each)})
		if packs := strings.Contains(t.Name(), "true"); packs != (twin.Cells > 0) {
			t.Fatalf("%+v", held)
		}
		random, misses, hits := rand.New(rand.NewPCG(2, 2)), uint64(0), uint64(0)
		r.store.ResetStats()
		for call := range 40 * tableLayers {
			l, chosen, wanted := call%tableLayers, sticky(random, tableExperts), make([]bool, tableExperts)
			if call/tableLayers%10 == 5 {
				chosen = everyExpert(tableExperts, 1)[:12]
			}
			for _, e := range chosen {
				wanted[e] = true
			}
			hits += uint64(len(slices.Compact(slices.Sorted(slices.Values(chosen)))))
			for _, transfer := range twin.Choose(l, wanted, true) {
				if transfer.FromRAM {
					misses, hits = misses+1, hits-1
				}
			}
			for i, slot := range r.route(l, chosen...) {
				if slot != twin.Slot(l, chosen[i]) {
					t.Fatalf("call %d put expert %d in slot %d, and the twin in %d", call, chosen[i], slot, twin.Slot(l, chosen[i]))
				}
			}
		}
		s := r.store.Stats()
		if share := float64(s.BytesUploaded) / float64(int64(misses)*each); s.ExpertMisses != misses || s.ExpertHits != hits || (share < 0.75) != (twin.Cells > 0) {
			t.Errorf("the twin had %d hits and %d misses: %v", hits, misses, s)
		}
	}, 36)
}

func TestAGraphReplaysATableWithNewChoices(t *testing.T) {
	onTables(t, func(t *testing.T, r *router) {
		ctx, graphs, random := t.Context(), r.dev.Graphs(), rand.New(rand.NewPCG(3, 3))
		choices := r.set(make([]int, 4))
		noError(t, errors.Join(graphs.Begin(r.stream), r.Fetch(r.stream, 2, 0, choices), r.Join()))
		g, err := graphs.End(r.stream)
		noError(t, err)
		defer func() { noError(t, graphs.Destroy(g)) }()
		for range 3 {
			r.route(1, everyExpert(tableExperts, 8)...) // abandoned, with a move ahead under way
			for range 5 {
				chosen := sticky(random, tableExperts)
				r.set(chosen)
				noError(t, graphs.Replay(g, r.stream))
				if slices.Min(r.check(2, chosen)) < 0 {
					t.Fatal("a choice has no slot")
				}
			}
			noError(t, r.Sleep(ctx, stats.RAM))
			if s := r.store.Stats(); s.VRAMLeased+s.ScheduledBytes != 0 {
				t.Errorf("asleep: %v", s)
			}
			wantError(t, r.Fetch(r.stream, 0, 0, choices), tiered.ErrArgument, "asleep")
			noError(t, r.Wake(ctx))
		}
	}, 40)
}

func TestAChoiceOutOfRangeIsReported(t *testing.T) {
	onTables(t, func(t *testing.T, r *router) {
		r.route(0, 3, tableExperts, -2, math.MaxInt32, 3, -1)
		if s := r.store.Stats(); s.ChoicesOutOfRange != 3 || s.ExpertMisses != 1 {
			t.Errorf("got %v", s)
		}
		wantError(t, r.Fetch(r.stream, 0, 0, r.set([]int{1})), tiered.ErrArgument, "3 choices")
		wantError(t, r.Fetch(r.stream, tableLayers, 0, tiered.Choices{}), tiered.ErrArgument, "no layer")
		wantError(t, r.Fetch(r.stream, 0, 1, tiered.Choices{}), tiered.ErrArgument, "no wave 1")
		r.route(0, 1)
	}, 20)
}

func TestThousandsOfExpertsShareSeveralPools(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		if strings.Contains(t.Name(), connected) {
			t.Skip("a connected store has no expert tables")
		}
		const layers, experts = 48, 128
		f := mixture(t, layers, experts, 4<<10)
		r := newRig(t, f, tiered.Options{Backend: dev, VRAM: f.bytes * 6 / 10, RAM: 4 * f.bytes}).table(tiered.TableOptions{})
		slots, random := map[vram.Ptr]int{}, rand.New(rand.NewPCG(4, 4))
		for l := range 3 * layers {
			slots[r.layers[l%layers].Map] = r.layers[l%layers].Slots
			r.route(l%layers, sticky(random, experts)...)
		}
		r.route(layers-1, everyExpert(experts, 1)...)
		all := 0
		for _, n := range slots {
			if all += n; n >= 1024 {
				t.Errorf("a pool has %d slots", n)
			}
		}
		if all < layers*experts/2 {
			t.Errorf("the pools have %v", slots)
		}
	})
}

func smallTable(t *testing.T, ram int64) *rig {
	return newRig(t, mixture(t, 4, 8, 4*unit), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 48 * unit, RAM: ram})
}

func TestPartsAreJoinedIntoOneStack(t *testing.T) {
	r := smallTable(t, 256*unit)
	own := tiered.TableLayer{Experts: []string{layer(0) + ".experts.0", layer(0) + ".experts.1"}, Joined: []int{2, 1, 1}}
	table := r.table(tiered.TableOptions{Layers: []tiered.TableLayer{own}, VRAM: 16 * unit})
	if table.route(0, 1, 0); !slices.Equal(table.layers[0].Stacks[0].Shape, []int64{2, unit/32 + 1, 64}) {
		t.Errorf("got %+v", table.layers[0])
	}
	for _, own.Joined = range [][]int{{1, 2, 1}, {2}, {2, 1, 1, 1}, {0, 4}} {
		_, err := r.consumer.ExpertTable(t.Context(), r.model, tiered.TableOptions{Layers: []tiered.TableLayer{own}})
		wantError(t, err, tiered.ErrArgument, "cannot be joined")
	}
}

func TestATableThatCannotBeIsRefusedWithWhatWouldDo(t *testing.T) {
	ctx, r := t.Context(), smallTable(t, 64*unit)
	opts := tiered.TableOptions{VRAM: unit}
	for _, tier := range []string{"VRAM", "RAM"} {
		_, err := r.consumer.ExpertTable(ctx, r.model, opts)
		e, ok := errors.AsType[*tiered.TooLargeError](err)
		if !ok || !strings.Contains(err.Error(), "the "+tier+" budget") {
			t.Fatalf("%s: %v", tier, err)
		}
		if tier == "VRAM" {
			opts.VRAM = e.Needed
		} else {
			r.pass() // leases still serve
			noError(t, r.store.SetRAM(ctx, e.Needed))
		}
	}
	r.table(opts).route(3, 1, 5, 7)
}

func TestAModelHasATableAndAScheduleThatYieldTogether(t *testing.T) {
	r := smallTable(t, 256*unit)
	table := r.table(tiered.TableOptions{VRAM: 32 * unit, Yield: true})
	p := r.schedule(tiered.ScheduleOptions{Order: []string{layer(0) + ".experts.0"}, Yield: true})
	for range 2 {
		p.pass()
		table.route(1, 2, 3)
		noError(t, table.Join())
	}
	if holdings := r.store.Status().Models[0].Holdings; len(holdings) != 2 || holdings[0].Kind != "expert table" {
		t.Errorf("got %+v", holdings)
	}
	r.use(layer(2) + ".experts.1")
	wantError(t, table.Fetch(r.stream, 0, 0, tiered.Choices{}), tiered.ErrClosed, "made way")
}

// rewritten returns the fixture with only these of its tensors, in this order.
func (f *fixture) rewritten(t *testing.T, tensors []synth.Tensor) *fixture {
	f.tensors = tensors
	noError(t, synth.Write(f.path, tensors, func(i int, off int64, dst []byte) { copy(dst, f.data[tensors[i].Name][off:]) }))
	return f
}

// The end of a shard may cut through an expert, whose tensors then come in another order than the others'.
func TestStacksAreInTheOrderOfTheirNames(t *testing.T) {
	f := mixture(t, 2, 4, 4*unit)
	for _, expert := range []int{2, 4} {
		slices.Reverse(f.tensors[expert*len(expertTensors):][:len(expertTensors)])
	}
	r := newRig(t, f.rewritten(t, f.tensors), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 48 * unit, RAM: 256 * unit})
	table := r.table(tiered.TableOptions{})
	table.route(0, everyExpert(4, 1)...)
	table.route(1, everyExpert(4, 1)...)
}

func TestALayerThatLacksAnExpertMustBeNamed(t *testing.T) {
	f := mixture(t, 1, 4, 4*unit)
	f = f.rewritten(t, slices.Delete(f.tensors, 2*len(expertTensors), 3*len(expertTensors)))
	r := newRig(t, f, tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 48 * unit, RAM: 256 * unit})
	_, err := r.consumer.ExpertTable(t.Context(), r.model, tiered.TableOptions{})
	wantError(t, err, tiered.ErrArgument, `experts.3" would answer the choice 2`)
	named := tiered.TableLayer{Experts: []string{layer(0) + ".experts.0", layer(0) + ".experts.1", layer(0) + ".experts.3"}}
	r.table(tiered.TableOptions{Layers: []tiered.TableLayer{named}}).route(0, 1, 0)
}

func TestWakingEmptiesTheMapAndKeepsWhatIsToBeReported(t *testing.T) {
	onTables(t, func(t *testing.T, r *router) {
		for range 2 {
			noError(t, r.dev.Compute(r.stream, time.Microsecond, r.out.ptr, r.layers[0].Map, 4*tableExperts))
			noError(t, r.out.expect(r.stream, slices.Repeat([]byte{0xff}, 4*tableExperts)))
			r.route(0, 3, tableExperts)
			noError(t, errors.Join(r.Sleep(t.Context(), stats.RAM), r.Wake(t.Context())))
			wantError(t, r.Fetch(r.stream, 0, 0, tiered.Choices{}), tiered.ErrArgument, "had 1 choices")
		}
	}, 20)
}

func TestSlotsReplaceTheChoicesOnlyInOneWave(t *testing.T) {
	r := smallTable(t, 256*unit).table(tiered.TableOptions{VRAM: 24 * unit})
	few := r.set([]int{7, 6})
	few.Slots = few.Experts
	noError(t, errors.Join(r.Fetch(r.stream, 0, 0, few), r.dev.Sync(r.stream)))
	all := r.set(everyExpert(8, 1))
	all.Slots = all.Experts
	wantError(t, r.Fetch(r.stream, 0, 0, all), tiered.ErrArgument, "overwrite the choices")
}
