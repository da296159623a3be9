package tiered_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// passes runs a schedule whose steps each have one tensor. A slow kernel copies each out in its turn.
type passes struct {
	*rig
	*tiered.Schedule
	out  *buffer
	want []byte
	at   []int64 // of each step, in out
}

func (r *rig) schedule(opts tiered.ScheduleOptions) *passes {
	r.t.Helper()
	s, err := r.consumer.Schedule(r.t.Context(), r.model, opts)
	noError(r.t, err)
	r.t.Cleanup(func() { noError(r.t, s.Close()) })
	p := &passes{rig: r, Schedule: s}
	for _, name := range s.Order() {
		p.at, p.want = append(p.at, int64(len(p.want))), append(p.want, r.data[p.tensor(name).Name]...)
	}
	p.out = newBuffer(r.t, r.dev, int64(len(p.want)))
	return p
}

func (p *passes) tensor(group string) tiered.Tensor { return slices.Collect(p.Tensors(group))[0] }

func (p *passes) steps(from, to int) error {
	for i, name := range p.Order()[from:to] {
		if err := p.Step(p.stream, from+i); err != nil {
			return err
		}
		t := p.tensor(name)
		noError(p.t, p.dev.Compute(p.stream, 300*time.Microsecond, p.out.ptr+vram.Ptr(p.at[from+i]), t.Ptr, t.Bytes))
	}
	return nil
}

// check compares what the steps have copied out, and wipes it.
func (p *passes) check() {
	p.t.Helper()
	noError(p.t, p.out.expect(p.stream, p.want))
	clear(p.out.host)
	noError(p.t, errors.Join(p.dev.Upload(p.stream, p.out.ptr, p.out.host), p.dev.Sync(p.stream)))
}

func (p *passes) pass() {
	p.t.Helper()
	noError(p.t, errors.Join(p.steps(0, len(p.at)), p.Join()))
	p.check()
}

func (p *passes) capture(from, to int) vram.Graph {
	p.t.Helper()
	graphs := p.dev.Graphs()
	noError(p.t, errors.Join(graphs.Begin(p.stream), p.steps(from, to), p.Join()))
	g, err := graphs.End(p.stream)
	noError(p.t, err)
	p.t.Cleanup(func() { noError(p.t, graphs.Destroy(g)) })
	return g
}

func (p *passes) replay(graphs ...vram.Graph) {
	p.t.Helper()
	for _, g := range graphs {
		noError(p.t, p.dev.Graphs().Replay(g, p.stream))
	}
}

const scheduled = 24

// onSchedules runs a test on a model of which each share fits the device, raw and packed.
func onSchedules(t *testing.T, test func(*testing.T, *rig), shares ...float64) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		if strings.Contains(t.Name(), connected) {
			t.Skip("a connected store has no schedules")
		}
		f := gaussian(t, scheduled, dev.Info().Granule*3/2+256<<10)
		for _, share := range shares {
			for _, pack := range []bool{false, true} {
				t.Run(fmt.Sprintf("%v,pack=%v", share, pack), func(t *testing.T) {
					test(t, newRig(t, f, tiered.Options{Backend: dev, VRAM: int64(share * float64(f.bytes)), RAM: 2 * f.bytes, Pack: pack, CacheDir: t.TempDir()}))
				})
			}
		}
	})
}

func TestAScheduleGivesEachStepItsBytes(t *testing.T) {
	onSchedules(t, func(t *testing.T, r *rig) {
		p := r.schedule(tiered.ScheduleOptions{})
		r.store.ResetStats()
		p.pass()
		noError(t, p.steps(0, 11)) // abandoned
		p.pass()
		other := *p
		other.rig = r.another()
		noError(t, p.steps(0, 7))
		other.pass()

		// A schedule that fits raw leaves packing to the background, whose reads would count as the pass's.
		if strings.HasSuffix(t.Name(), "pack=true") {
			noError(t, r.model.Pack(t.Context(), nil))
		}
		r.store.ResetStats()
		p.pass()
		s, held := r.store.Stats(), p.Status()
		if int64(s.BytesUploaded) != held.LinkBytes || s.NVMeBytes != 0 || s.SchedulePasses != 1 || s.TotalAccesses() != scheduled || s.ScheduledBytes != held.VRAMBytes {
			t.Errorf("a pass of %+v gave %v", held, s)
		}
		model := r.store.Status().Models[0]
		if model.Asleep || model.VRAMBytes != held.RawBytes+held.PackedBytes || model.RAMBytes != held.StreamedBytes || !slices.Equal(model.Holdings, []tiered.HoldingStatus{held}) {
			t.Errorf("%+v shows as %+v", held, model)
		}
		noError(t, r.store.Audit())
	}, 0.25, 0.5, 0.9, 1.2)
}

func TestAScheduleShowsInVRAMWhatLeasesLeftInRAM(t *testing.T) {
	onSchedules(t, func(t *testing.T, r *rig) {
		noError(t, r.model.Sleep(t.Context(), stats.RAM))
		held := r.schedule(tiered.ScheduleOptions{}).Status()
		if model := r.store.Status().Models[0]; model.VRAMBytes != held.RawBytes+held.PackedBytes || model.RAMBytes < held.StreamedBytes {
			t.Errorf("%+v shows as %d bytes in VRAM and %d in RAM", held, model.VRAMBytes, model.RAMBytes)
		}
	}, 0.5)
}

func TestGraphsShareASchedule(t *testing.T) {
	onSchedules(t, func(t *testing.T, r *rig) {
		ctx, p := t.Context(), r.schedule(tiered.ScheduleOptions{})
		whole, pieces := p.capture(0, scheduled), []vram.Graph{p.capture(0, 1), p.capture(1, 9), p.capture(9, 10), p.capture(10, scheduled)}
		r.store.ResetStats()
		for _, to := range []stats.Tier{stats.RAM, stats.NVMe} {
			p.replay(whole)
			p.check()
			p.replay(pieces[:2]...) // abandoned
			p.replay(pieces...)
			p.check()
			p.replay(pieces[:2]...)
			noError(t, errors.Join(p.steps(9, 10), p.Join()))
			p.replay(pieces[3], whole)

			noError(t, p.Sleep(ctx, to))
			if s := r.store.Stats(); s.VRAMLeased+s.ScheduledBytes != 0 || s.VRAMUsed != s.VRAMReserved {
				t.Errorf("asleep: %v", s)
			}
			p.check()
			wantError(t, p.Step(r.stream, 0), tiered.ErrArgument, "asleep")
			for _, name := range p.Order() { // leases take the memory meanwhile
				r.use(name)
			}
			noError(t, p.Wake(ctx))
		}
		if s := r.store.Stats(); s.GraphLaunches != 2*11 || s.SchedulePasses != 2*4 || s.GraphsOutOfTurn != 0 || s.GraphChunks == 0 {
			t.Errorf("got %v", s)
		}
		p.replay(pieces[0], pieces[2])
		noError(t, r.dev.Sync(r.stream))
		wantError(t, p.Step(r.stream, 0), tiered.ErrArgument, "replayed out of turn")
		p.pass()
	}, 0.4)
}

func smallSchedule(t *testing.T, opts tiered.ScheduleOptions) *passes {
	return newRig(t, evenLayers(t, 16, unit), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 8 * unit, RAM: ampleRAM}).schedule(opts)
}

func TestAStepOutOfTurnIsAnError(t *testing.T) {
	p := smallSchedule(t, tiered.ScheduleOptions{})
	noError(t, p.steps(0, 3))
	for step, words := range map[int]string{2: `take step 3, "layers.3"`, 4: "out of turn", 16: "no step 16", -1: "no step -1"} {
		wantError(t, p.Step(p.stream, step), tiered.ErrArgument, words)
	}
	wantError(t, p.Step(p.another().stream, 3), tiered.ErrArgument, "Join")
	wantError(t, p.Sleep(t.Context(), stats.RAM), tiered.ErrLeased, "Join")
	noError(t, errors.Join(p.steps(3, 16), p.Join()))
	p.check()
	noError(t, p.Close())
	wantError(t, p.Step(p.stream, 0), tiered.ErrClosed)
}

func TestAScheduleHoldsItsMemoryAsALeaseDoes(t *testing.T) {
	ctx, p := t.Context(), smallSchedule(t, tiered.ScheduleOptions{VRAM: 7 * unit})
	p.use(layer(0))
	wantError(t, p.try(ctx, layer(0), layer(1)), tiered.ErrBusy, "schedule", "sleep")
	wantError(t, p.model.Unload(ctx), tiered.ErrLeased, "schedule")
	wantError(t, p.model.Sleep(ctx, stats.RAM), tiered.ErrLeased, "schedule")
	wantError(t, p.store.SetRAM(ctx, 2*unit), tiered.ErrLeased, "schedules")
	p.pass()
	noError(t, p.Sleep(ctx, stats.NVMe))
	p.use(layer(0), layer(1))
	noError(t, p.model.Unload(ctx))
	if s := p.store.Stats(); s.VRAMUsed != 0 || s.RAMUsed != s.RAMReserved {
		t.Errorf("after Unload: %v", s)
	}
	wantError(t, p.Wake(ctx), tiered.ErrClosed)
}

func TestAScheduleThatYieldsMakesWay(t *testing.T) {
	for name, disturb := range map[string]func(*passes) error{
		"an acquire":       func(p *passes) error { return p.try(p.t.Context(), layer(3)) },
		"a hint":           func(p *passes) error { return p.consumer.Prefetch(p.t.Context(), p.model, layer(3)) },
		"sleep":            func(p *passes) error { return p.model.Sleep(p.t.Context(), stats.NVMe) },
		"unloading":        func(p *passes) error { return p.model.Unload(p.t.Context()) },
		"a smaller budget": func(p *passes) error { return p.store.SetVRAM(p.t.Context(), unit) },
		"a larger one":     func(p *passes) error { return p.store.SetVRAM(p.t.Context(), 32*unit) },
		"less RAM":         func(p *passes) error { return p.store.SetRAM(p.t.Context(), 2*unit) },
	} {
		t.Run(name, func(t *testing.T) {
			p := smallSchedule(t, tiered.ScheduleOptions{Yield: true})
			p.pass()
			noError(t, errors.Join(p.steps(0, 16), p.Join())) // its kernels are still queued
			if s := p.store.Stats(); s.VRAMLeased != 0 {
				t.Errorf("between passes: %v", s)
			}
			noError(t, disturb(p))
			p.check()
			wantError(t, p.Step(p.stream, 0), tiered.ErrClosed)
			noError(t, p.Close())
			if s := p.store.Stats(); s.ScheduledBytes+s.RAMLeased != 0 {
				t.Errorf("afterwards: %v", s)
			}
			p.store.ResetStats() // the peak was under the old budget
		})
	}
}

func TestAScheduleThatCannotBeIsRefusedWithWhatWouldDo(t *testing.T) {
	ctx, f := t.Context(), evenLayers(t, 16, 4*unit)
	for tier, opts := range map[string]tiered.Options{
		"VRAM": {Device: "sim", VRAM: 3 * unit, RAM: 4 * ampleRAM}, "RAM": {Device: "sim", VRAM: 24 * unit, RAM: 16 * unit}, "none": {Device: "none", RAM: 24 * unit},
	} {
		r := newRig(t, f, opts)
		_, err := r.consumer.Schedule(ctx, r.model, tiered.ScheduleOptions{})
		e, ok := errors.AsType[*tiered.TooLargeError](err)
		if !ok {
			t.Fatalf("%s: %v", tier, err)
		}
		if tier == "VRAM" {
			noError(t, r.store.SetVRAM(ctx, e.Needed))
		} else {
			r.pass() // leases still serve
			noError(t, r.store.SetRAM(ctx, e.Needed))
		}
		r.schedule(tiered.ScheduleOptions{}).pass()
		noError(t, r.store.SetVRAM(ctx, 64*unit))
	}
	client := newServed(t, f, tiered.Options{Device: "sim"}).client(f)
	_, err := client.consumer.Schedule(ctx, client.model, tiered.ScheduleOptions{})
	wantError(t, err, errors.ErrUnsupported, "connected")
}

func TestAScheduleTakesTheOrderThatWasLearnedOrStated(t *testing.T) {
	f := evenLayers(t, 16, unit)
	r := newRig(t, f, tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 6 * unit, RAM: ampleRAM})
	order := []string{layer(9), layer(2), layer(7), layer(4), layer(0), layer(1), layer(3), layer(15)}
	for _, name := range slices.Repeat(order, 2) {
		r.use(name)
	}
	p := r.schedule(tiered.ScheduleOptions{})
	if p.pass(); !slices.Equal(p.Order(), order) {
		t.Errorf("it learned %v", p.Order())
	}
	noError(t, p.Close())

	p = r.schedule(tiered.ScheduleOptions{Order: append(order, layer(2)), Resident: []string{layer(5)}, Sparse: []string{layer(9)}})
	p.pass()
	always := newBuffer(t, r.dev, unit)
	noError(t, r.dev.Compute(r.stream, 0, always.ptr, p.tensor(layer(5)).Ptr, unit))
	noError(t, always.expect(r.stream, f.data[layer(5)+".weight"]))
	if held := p.Status(); held.LinkBytes != held.StreamedBytes-unit {
		t.Errorf("the sparse group crosses the link: %+v", held)
	}
	_, err := r.consumer.Schedule(t.Context(), r.model, tiered.ScheduleOptions{Order: []string{"other"}})
	wantError(t, err, tiered.ErrNotFound, "other")
}

func TestRowsDecideWhichStepsStream(t *testing.T) {
	f := evenLayers(t, 32, unit)
	r := newRig(t, f, tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 24 * unit, RAM: ampleRAM})
	rows := map[string]int{}
	for i := 16; i < 32; i++ {
		rows[layer(i)] = 4096
	}
	// The steps that stream share a few addresses.
	earlyKept := func(opts tiered.ScheduleOptions) (own int) {
		p := r.schedule(opts)
		p.pass()
		users := map[vram.Ptr]int{}
		for i := range 32 {
			users[p.tensor(layer(i)).Ptr]++
		}
		for i := range 16 {
			if users[p.tensor(layer(i)).Ptr] == 1 {
				own++
			}
		}
		noError(t, p.Close())
		return own
	}
	if even, paced := earlyKept(tiered.ScheduleOptions{}), earlyKept(tiered.ScheduleOptions{Rows: rows}); paced < even+3 {
		t.Errorf("%d of the short steps stay in VRAM, and %d without rows", paced, even)
	}
	_, err := r.consumer.Schedule(t.Context(), r.model, tiered.ScheduleOptions{Rows: map[string]int{"other": 1}})
	wantError(t, err, tiered.ErrNotFound, "other")
	_, err = r.consumer.Schedule(t.Context(), r.model, tiered.ScheduleOptions{Rows: map[string]int{layer(0): -1}})
	wantError(t, err, tiered.ErrArgument, "negative")
}

func TestAPackedModelOfMoreThanTheBudgetCrossesTheLinkOnce(t *testing.T) {
	f := gaussian(t, 96, 4*unit)
	r := newRig(t, f, tiered.Options{Device: "sim", VRAM: f.bytes * 10 / 14, RAM: f.bytes, Pack: true, CacheDir: t.TempDir()})
	p := r.schedule(tiered.ScheduleOptions{})
	p.pass()
	if s := r.store.Stats(); p.Status().LinkBytes > 0 || int64(s.BytesUploaded) > f.bytes*3/4 {
		t.Errorf("%+v: %v", p.Status(), s)
	}
}

func TestDevicesShareTheRAMOfTheirSchedules(t *testing.T) {
	f := evenLayers(t, 32, unit)
	fl := newFleet(t, f, tiered.Options{VRAM: 8 * unit, RAM: f.bytes}, sims(t, 2)...)
	first, second := fl.rigs[0].schedule(tiered.ScheduleOptions{}), fl.rigs[1].schedule(tiered.ScheduleOptions{})
	first.pass()
	noError(t, first.Close())
	second.pass()
}

func TestAPackedScheduleWakesRawOnceRAMCannotStageItsParcels(t *testing.T) {
	f := gaussian(t, 4, 2<<20)
	r := newRig(t, f, tiered.Options{Device: "sim", VRAM: 4 * f.bytes, RAM: 8 * f.bytes, Pack: true, CacheDir: t.TempDir()})
	noError(t, r.model.Pack(t.Context(), nil))
	p := r.schedule(tiered.ScheduleOptions{})
	noError(t, p.Sleep(t.Context(), stats.NVMe))
	noError(t, r.store.SetRAM(t.Context(), leastRAM))
	r.store.ResetStats()
	noError(t, p.Wake(t.Context()))
	if uploaded, raw := int64(r.store.Stats().BytesUploaded), p.Status().RawBytes; uploaded < raw {
		t.Errorf("%d bytes of %d were uploaded", uploaded, raw)
	}
	p.pass()
}
