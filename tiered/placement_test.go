package tiered_test

import (
	"fmt"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// moved makes a pass without reading back, and returns what was moved for it.
func (r *rig) moved() (uploaded, read int64) {
	r.t.Helper()
	for _, g := range r.model.Info().Groups {
		l := r.acquire(g.Name)
		u, n := l.Moved()
		uploaded, read = uploaded+u, read+n
		noError(r.t, l.Release())
	}
	noError(r.t, r.consumer.Sync(r.t.Context()))
	return uploaded, read
}

// with returns the rig with one more model.
func (r *rig) with(f *fixture) *rig {
	r.t.Helper()
	other := *r
	var err error
	other.fixture = f
	other.model, err = r.store.Load(r.t.Context(), f.path)
	noError(r.t, err)
	return &other
}

func (r *rig) freeOnDevice() int64 {
	r.t.Helper()
	free, _, err := r.dev.Memory()
	noError(r.t, err)
	return free
}

func (r *rig) addresses() map[string]vram.Ptr {
	r.t.Helper()
	at := map[string]vram.Ptr{}
	for _, g := range r.model.Info().Groups {
		l := r.acquire(g.Name)
		for tensor := range l.Tensors() {
			at[tensor.Name] = tensor.Ptr
		}
		noError(r.t, r.verify(r.t.Context(), l))
		noError(r.t, l.Release())
	}
	return at
}

func TestSteadyPassesMoveLittleMoreThanTheBudgetsForce(t *testing.T) {
	t.Parallel()
	const layers, size = 32, 600<<10 + 512
	f := evenLayers(t, layers, size)
	for _, inVRAM := range []int64{3, 12, 22} {
		for _, shortfall := range []int64{-7, 0, 6} {
			t.Run(fmt.Sprintf("%d layers in VRAM, short by %d", inVRAM, shortfall), func(t *testing.T) {
				r := newRig(t, f, tiered.Options{Device: "sim", VRAM: inVRAM * size, RAM: (layers - inVRAM - shortfall) * size})
				r.moved()
				r.moved()
				before := r.store.Stats()
				for range 3 {
					uploaded, read := r.moved()
					if limit := (layers - inVRAM + 3) * size; uploaded > limit {
						t.Errorf("a pass uploaded %d bytes, want at most %d", uploaded, limit)
					}
					if limit := (shortfall + 7) * size; read > limit {
						t.Errorf("a pass read %d bytes, want at most %d", read, limit)
					}
				}
				if wasted := r.store.Stats().Sub(before).PrefetchWastedBytes; wasted > 0 {
					t.Errorf("%d bytes were fetched for nothing", wasted)
				}
				r.pass()
			})
		}
	}
}

func TestAModelSleepsAndWakesAtTheSameAddresses(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		f := transformer(t, dev.Info().Granule, 6, 0)
		r := newRig(t, f, tiered.Options{Backend: dev, VRAM: 2 * f.bytes, RAM: 4 * f.bytes})
		want := r.addresses()
		for _, tier := range []stats.Tier{stats.RAM, stats.NVMe} {
			free := r.freeOnDevice()
			noError(t, r.model.Sleep(t.Context(), tier))
			asleep := r.store.Stats()
			if freed := r.freeOnDevice() - free; asleep.VRAMUsed != 0 || freed < f.bytes {
				t.Errorf("asleep in %s, the store holds %d bytes of VRAM, and the driver got %d of %d back", tier, asleep.VRAMUsed, freed, f.bytes)
			}
			noError(t, r.model.Wake(t.Context()))
			awake := r.store.Stats()
			if read := int64(awake.Sub(asleep).NVMeBytes); (tier == stats.RAM) != (read == 0) || read > f.bytes {
				t.Errorf("waking from %s read %d bytes of the file", tier, read)
			}
			for name, at := range r.addresses() {
				if at != want[name] {
					t.Errorf("%s moved from %#x to %#x", name, want[name], at)
				}
			}
			if more := r.store.Stats().Sub(awake).BytesUploaded; more > 0 {
				t.Errorf("a pass after Wake uploaded %d bytes", more)
			}
		}
	})
}

func TestSleepSparesLeasesAndPins(t *testing.T) {
	const size = 64 << 10
	r := newRig(t, evenLayers(t, 8, size), tiered.Options{Device: "sim", VRAM: 4 * size, RAM: 3 * size})
	noError(t, r.model.Pin(t.Context(), layer(7)))
	l := r.acquire(layer(0))
	wantError(t, r.model.Sleep(t.Context(), stats.RAM), tiered.ErrLeased, layer(0))
	wantError(t, r.model.Sleep(t.Context(), stats.VRAM), tiered.ErrArgument)
	noError(t, l.Release())

	noError(t, r.model.Sleep(t.Context(), stats.RAM)) // RAM has room for only a part
	if used := r.store.Stats().VRAMUsed; used != size {
		t.Errorf("asleep, the store holds %d bytes of VRAM, want the pinned %d", used, size)
	}
	noError(t, r.model.Wake(t.Context())) // and so has VRAM
	if used := r.store.Stats().VRAMUsed; used != 4*size {
		t.Errorf("awake, the store holds %d bytes of VRAM, want the budget", used)
	}
	r.pass()
}

func TestShrinkingReturnsMemoryToTheDriver(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		size := dev.Info().Granule
		r := newRig(t, evenLayers(t, 12, size), tiered.Options{Backend: dev, VRAM: 12 * size, RAM: 12 * size})
		for _, groups := range []int64{6, 6, 6, 12} { // so that the driver has made its own allocations for every stream
			noError(t, r.store.SetVRAM(t.Context(), groups*size))
			r.pass()
		}
		full := r.freeOnDevice()
		expectHeld := func(groups int64) {
			t.Helper()
			if got := 12*size - (r.freeOnDevice() - full); got > groups*size {
				t.Errorf("the driver says that the store holds %d bytes, want %d", got, groups*size)
			}
		}
		noError(t, r.store.SetVRAM(t.Context(), 6*size))
		expectHeld(6)
		r.pass()

		l := r.acquire(layer(1), layer(2), layer(3))
		wantError(t, r.store.SetVRAM(t.Context(), 2*size), tiered.ErrLeased, layer(2), "over the new budget")
		expectHeld(3)
		noError(t, r.verify(t.Context(), l))
		noError(t, l.Release())
		noError(t, r.store.SetVRAM(t.Context(), 2*size))
		expectHeld(2)
		r.pass()

		noError(t, r.model.Pin(t.Context(), layer(0), layer(1)))
		wantError(t, r.store.SetVRAM(t.Context(), size), tiered.ErrTooLarge, "pinned")
		noError(t, r.store.SetVRAM(t.Context(), 12*size))
		r.pass()
		if uploaded, _ := r.moved(); uploaded != 0 {
			t.Errorf("with the budget back, a pass uploads %d bytes", uploaded)
		}
	})
}

func TestTheRAMBudgetChangesUnderARunningModel(t *testing.T) {
	const size = 128 << 10
	r := newRig(t, evenLayers(t, 24, size), tiered.Options{Device: "sim", VRAM: 4 * size, RAM: 32 * size})
	for _, inRAM := range []int64{32, 4, 32} {
		noError(t, r.store.SetRAM(t.Context(), inRAM*size))
		r.pass()
		r.pass()
		if _, read := r.moved(); (read == 0) != (inRAM == 32) {
			t.Errorf("with RAM for %d layers of 24, a pass reads %d bytes", inRAM, read)
		}
		if used := r.store.Stats().RAMUsed; used > inRAM*size {
			t.Errorf("%d bytes of RAM are in use under a budget of %d", used, inRAM*size)
		}
	}
}

func TestModelsSwapThroughRAMAndByPriority(t *testing.T) {
	const size = 64 << 10
	a := newRig(t, evenLayers(t, 16, size), tiered.Options{Device: "sim", VRAM: 20 * size, RAM: 128 * size})
	b := a.with(evenLayers(t, 17, size))
	for swap := range 8 {
		running := []*rig{a, b}[swap%2]
		_, read := running.moved()
		running.pass()
		running.pass()
		if uploaded, _ := running.moved(); uploaded > 0 || swap >= 6 && read > 0 {
			t.Errorf("swap %d read %d bytes, and its fourth pass uploaded %d", swap, read, uploaded)
		}
	}

	a.pass()
	a.pass()
	a.pass()
	noError(t, a.model.SetPriority(1))
	for range 5 {
		b.pass()
	}
	if uploaded, _ := a.moved(); uploaded > 0 {
		t.Errorf("the model of higher priority lost %d bytes", uploaded)
	}
}

func TestShrinkingRAMTakesAnIdleConsumersReadAhead(t *testing.T) {
	const size = 512 << 10
	idle := newRig(t, evenLayers(t, 16, size), tiered.Options{Device: "sim", VRAM: 3 * size, RAM: 6 * size})
	for i := range 36 {
		idle.use(layer(i % 16))
	}
	noError(t, idle.store.SetRAM(t.Context(), size))
	idle.another().use(layer(12)) // needs staging
	noError(t, idle.store.SetRAM(t.Context(), 6*size))
}

func TestPinsCountByTheSlabsTheyOccupy(t *testing.T) {
	const granule = 2 << 20
	dev, err := vram.NewSim(vram.SimOptions{Granule: granule})
	noError(t, err)
	t.Cleanup(func() { noError(t, dev.Close()) })
	expert := func(i int) string { return fmt.Sprintf("layers.0.experts.%d", i) }
	tensors := []synth.Tensor{u8("layers.0.weight", granule)}
	for i := range 8 {
		tensors = append(tensors, u8(expert(i)+".weight", granule/4))
	}
	r := newRig(t, writeFixture(t, 1, tensors...), tiered.Options{Backend: dev, VRAM: 2 * granule})
	for i := range 8 {
		r.use(expert(i))
	}
	noError(t, r.model.Pin(t.Context(), expert(0), expert(7)))
	wantError(t, r.try(t.Context(), layer(0)), tiered.ErrTooLarge, "6MiB", "unpin")
	noError(t, r.store.SetVRAM(t.Context(), 3*granule))
	r.use(layer(0))
}

func TestTryAcquireTakesOnlyWhatIsResident(t *testing.T) {
	r := newRig(t, evenLayers(t, 4, 64<<10), tiered.Options{Device: "none"})
	if r.consumer.TryAcquire(r.model, layer(3)) != nil || r.consumer.TryAcquire(r.model, "other") != nil || r.store.Stats().RAMUsed != 0 {
		t.Fatal("TryAcquire did something with a group that is not resident")
	}
	r.use(layer(3))
	l := r.consumer.TryAcquire(r.model, layer(3))
	if l == nil {
		t.Fatal("TryAcquire refused a resident group")
	}
	noError(t, r.verify(t.Context(), l))
	noError(t, l.Release())
}
