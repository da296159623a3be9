package tiered_test

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestEndings(t *testing.T) {
	for name, end := range map[string]func(*rig) error{
		"Unload":         func(r *rig) error { return r.model.Unload(r.t.Context()) },
		"Consumer.Close": func(r *rig) error { return r.consumer.Close() },
		"Store.Close":    func(r *rig) error { return r.store.Close() },
	} {
		run := func(what string, test func(*testing.T, *rig)) {
			t.Run(name+" "+what, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { test(t, slotRig(t, 3, 2, vram.SimOptions{})) })
			})
		}
		run("names the leases, which stay valid", func(t *testing.T, r *rig) {
			leases := []*tiered.Lease{r.acquire(layer(0)), r.acquire(layer(2))}
			wantError(t, end(r), tiered.ErrLeased, layer(0), layer(2), "consumer 1")
			for _, l := range leases {
				noError(t, r.verify(t.Context(), l))
				noError(t, l.Release())
			}
			noError(t, end(r))
		})
		run("refuses later calls", func(t *testing.T, r *rig) {
			r.pass()
			noError(t, r.consumer.Prefetch(t.Context(), r.model, layer(0)))
			noError(t, end(r))
			noError(t, end(r))
			wantError(t, r.try(t.Context(), layer(0)), tiered.ErrClosed)
			wantError(t, r.consumer.Prefetch(t.Context(), r.model, layer(0)), tiered.ErrClosed)
			wantError(t, r.consumer.Copy(t.Context(), r.model), tiered.ErrClosed)
		})
		run("waits for queued work", func(t *testing.T, r *rig) {
			seen, l := newBuffer(t, r.dev, unit), r.acquire(layer(0))
			tensor, err := l.Tensor("layers.0.weight")
			noError(t, err)
			began := time.Now()
			noError(t, r.dev.Compute(r.stream, time.Second, seen.ptr, tensor.Ptr, unit))
			noError(t, l.Release())
			noError(t, end(r))
			if time.Since(began) < time.Second {
				t.Error("it returned while a kernel was running")
			}
			noError(t, seen.expect(r.stream, r.data[tensor.Name]))
		})
	}
}

func TestCloseFailsWaitersAndLaterCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, ctx := slotRig(t, 2, 1, vram.SimOptions{}), t.Context()
		held := r.acquire(layer(0))
		waiting := r.another().request(layer(1))
		wantError(t, r.store.Close(), tiered.ErrLeased)
		wantError(t, waiting.outcome(), tiered.ErrClosed)
		noError(t, held.Release())
		noError(t, r.store.Close())

		wantError(t, errorOf(r.store.Load(ctx, r.path)), tiered.ErrClosed)
		wantError(t, r.model.Pin(ctx), tiered.ErrClosed)
		wantError(t, r.model.Unpin(), tiered.ErrClosed)
		wantError(t, r.consumer.Sync(ctx), tiered.ErrClosed)
		wantError(t, r.another().try(ctx, layer(0)), tiered.ErrClosed)
	})
}

func TestUnloadReturnsRAMThatAnotherModelHadFilled(t *testing.T) {
	f := writeFixture(t, 1, u8("row", 1<<20))
	r := newRig(t, f, tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 64 << 20, RAM: 64 << 20})
	twin, err := r.store.Load(t.Context(), f.path)
	noError(t, err)
	for _, m := range []*tiered.Model{r.model, twin} {
		noError(t, m.Sleep(t.Context(), stats.RAM))
	}
	noError(t, r.model.Unload(t.Context()))
	noError(t, twin.Unload(t.Context()))
	if used := r.store.Stats().RAMUsed; used > 0 {
		t.Errorf("%d bytes of RAM stay", used)
	}
}

func TestUnloadReturnsAllMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev := newSim(t, vram.SimOptions{})
		r := newRig(t, transformer(t, unit, 6, 2), tiered.Options{Backend: dev, VRAM: 8 * unit, RAM: 12 * unit})
		for range 2 {
			r.pass()
			r.pass()
			noError(t, r.model.Pin(t.Context(), layer(0)))
			settle() // staging chunks come back a moment after their copies
			noError(t, r.model.Unload(t.Context()))
			free, total, err := dev.Memory()
			noError(t, err)
			if s := r.store.Stats(); free != total || s.VRAMUsed != 0 || s.VRAMPinned != 0 || s.RAMUsed != 0 {
				t.Errorf("the driver still lends %d bytes: %v", total-free, s)
			}
			r.model, err = r.store.Load(t.Context(), r.path)
			noError(t, err)
		}
	})
}

func TestModelsShareABudget(t *testing.T) {
	a := newRig(t, evenLayers(t, 3, unit), tiered.Options{Device: "sim", VRAM: 3 * unit, RAM: 5 * unit})
	b := a.another()
	b.fixture = evenLayers(t, 4, unit)
	var err error
	b.model, err = a.store.Load(t.Context(), b.path)
	noError(t, err)
	if a.model.Name() == b.model.Name() {
		t.Errorf("both models are named %s", a.model.Name())
	}
	for range 3 {
		a.pass()
		b.pass()
	}
	b.hold(layer(0))
	noError(t, a.model.Unload(t.Context()))
	b.pass()
}

func TestAReleasedLeaseLendsNothing(t *testing.T) {
	r := slotRig(t, 1, 1, vram.SimOptions{})
	l := r.acquire(layer(0))
	tensor, err := l.Tensor("layers.0.weight")
	noError(t, err)
	noError(t, l.Release())
	noError(t, l.Release())
	wantError(t, errorOf(l.Tensor(tensor.Name)), tiered.ErrReleased)
	wantError(t, l.ReadAt(t.Context(), make([]byte, 1), tensor, 0), tiered.ErrReleased)
	if tensors := slices.Collect(l.Tensors()); len(tensors) > 0 {
		t.Errorf("it still yields %v", tensors)
	}
}

// The acquire's bytes fit but its slabs do not, so its blocks are placed and then given up.
func TestARefusedAcquireLetsGoOfWhatWasReadAhead(t *testing.T) {
	f := transformer(t, unit, 12, 1)
	for refused := 8; refused < 11; refused++ {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, f, tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 7 * unit / 2, RAM: 10 * unit})
			for i := range 30 {
				r.use(layer(i % 12))
			}
			settle()
			wantError(t, r.try(t.Context(), layer(refused), "layers.0.experts.0"), tiered.ErrTooLarge)
			noError(t, r.store.Close())
		})
	}
}
