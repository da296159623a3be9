package tiered_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestTooLargeNamesTheLeastBudget(t *testing.T) {
	f := transformer(t, unit, 3, 4)
	for _, groups := range [][]string{
		{"layers.1"},
		{"layers.0", "layers.2"},
		{"layers.1", "layers.0.experts.0", "layers.0.experts.1", "layers.1.experts.2", "layers.2.experts.3"},
	} {
		for device, tier := range map[string]string{"sim": "VRAM", "none": "RAM"} {
			try := func(budget int64) error {
				return newRig(t, f, tiered.Options{Device: device, VRAM: budget, RAM: budget}).try(t.Context(), groups...)
			}
			err := try(unit)
			wantError(t, err, tiered.ErrTooLarge, groups[0], "least budget")
			refusal, _ := errors.AsType[*tiered.TooLargeError](err)
			if refusal.Tier != tier || refusal.Budget != unit {
				t.Errorf("the refusal is %+v", *refusal)
			}
			noError(t, try(refusal.Needed))
			wantError(t, try(refusal.Needed-unit), tiered.ErrTooLarge)
		}
	}
}

func TestTooLargeDoesNotWaitItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 3, 1, vram.SimOptions{})
		held := r.acquire(layer(0))
		ahead := r.another().request(layer(1))
		wantError(t, r.another().request(layer(1), layer(2)).outcome(), tiered.ErrTooLarge)
		noError(t, held.Release())
		ahead.finish()
	})
}

// Experts share slabs. However earlier tenants left them, a request that fits the budget is served.
func TestWhatFitsIsServedWhateverCameBefore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, transformer(t, unit, 2, 3), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 4 * unit, RAM: ampleRAM})
		busy := r.another()
		l := busy.acquire("layers.0.experts.0")
		noError(t, r.dev.Compute(busy.stream, time.Second, 0, 0, 0))
		noError(t, l.Release())
		r.use("layers.1.experts.0", "layers.1.experts.1", "layers.1.experts.2", "layers.1")
	})
}

func TestBusyBreaksADeadlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := slotRig(t, 4, 2, vram.SimOptions{})
		b := a.another()
		ofA, ofB := a.acquire(layer(0)), b.acquire(layer(1))
		more := a.request(layer(2))
		more.mustWait()
		wantError(t, b.request(layer(3)).outcome(), tiered.ErrBusy, layer(3), layer(0), "release")
		more.mustWait()

		noError(t, ofB.Release())
		noError(t, more.outcome())
		wantError(t, a.request(layer(3)).outcome(), tiered.ErrBusy) // it holds everything itself
		more.finish()
		noError(t, ofA.Release())
	})
}

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 4, 2, vram.SimOptions{})
		held := r.acquire(layer(0))
		// The second would fit at once, and the third needs no room at all.
		line := []*request{r.another().request(layer(1), layer(2)), r.another().request(layer(3)), r.another().request(layer(0))}
		for _, q := range line {
			q.mustWait()
		}
		noError(t, held.Release())
		line[1].mustWait()
		line[2].mustWait()
		for _, q := range line {
			q.finish()
		}
	})
}

func TestAHolderGoesFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 4, 2, vram.SimOptions{})
		held := r.acquire(layer(0))
		older := r.another().request(layer(1), layer(2))
		r.request(layer(3)).finish()
		older.mustWait()
		noError(t, held.Release())
		older.finish()
	})
}

func TestNoStarvation(t *testing.T) {
	t.Run("without pause", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			r := slotRig(t, 2, 1, vram.SimOptions{})
			held := r.acquire(layer(0))
			b := r.another().request(layer(1))
			noError(t, held.Release())
			again := r.request(layer(0))
			again.mustWait()
			b.finish()
			again.finish()
		})
	})
	t.Run("hand over hand", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			r := slotRig(t, 2, 1, vram.SimOptions{})
			held := r.acquire(layer(0))
			b := r.another().request(layer(1))
			var err error
			for i := 0; i < 10_000 && err == nil; i++ {
				var next *tiered.Lease
				next, err = r.consumer.Acquire(t.Context(), r.model, layer(0))
				noError(t, held.Release())
				held = next
			}
			wantError(t, err, tiered.ErrBusy)
			b.finish()
		})
	})
}

func TestCancellingAWaiterLetsTheNextThrough(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 4, 2, vram.SimOptions{})
		held := r.acquire(layer(0))
		large, small := r.another().request(layer(1), layer(2)), r.another().request(layer(3))
		small.mustWait()
		large.cancel()
		wantError(t, large.outcome(), context.Canceled)
		small.finish()
		noError(t, held.Release())
	})
}

// holdUp returns a simulator in which a call blocks until the channel is closed.
func holdUp(call string) (vram.SimOptions, chan struct{}) {
	gate := make(chan struct{})
	return vram.SimOptions{Fault: func(name string) error {
		if name == call {
			<-gate
		}
		return nil
	}}, gate
}

func TestOneLoadServesAllAndOutlivesItsFirstCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim, gate := holdUp("Create")
		r := slotRig(t, 2, 1, sim)
		first := r.request(layer(0))
		var others []*request
		for range 8 {
			others = append(others, r.another().request(layer(0)))
		}
		first.cancel()
		wantError(t, first.outcome(), context.Canceled)
		others[0].mustWait()
		close(gate)
		for _, q := range others {
			q.finish()
		}
		if s := r.store.Stats(); s.NVMeBytes != unit || s.BytesUploaded != unit || s.LayersLoaded != 1 {
			t.Errorf("nine acquires took more than one load: %v", s)
		}
	})
}

func TestALoadThatWasGivenUpServesALatecomer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim, gate := holdUp("Create")
		r := newRig(t, evenLayers(t, 1, unit), tiered.Options{Backend: newSim(t, sim), VRAM: unit, RAM: ampleRAM})
		first := r.request(layer(0))
		first.cancel()
		wantError(t, first.outcome(), context.Canceled)
		late := r.another().request(layer(0))
		close(gate)
		late.finish()
	})
}

func TestAStalledStreamHoldsUpNoOtherConsumer(t *testing.T) {
	for name, ram := range map[string]int64{"from RAM": ampleRAM, "from the file": leastRAM} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const stall = 10 * time.Second
				stalled := newRig(t, evenLayers(t, 8, unit), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 4 * unit, RAM: ram})
				other := stalled.another()
				other.pass()
				l := stalled.acquire(layer(7))
				noError(t, stalled.dev.Compute(stalled.stream, stall, 0, 0, 0))
				noError(t, l.Release())

				began := time.Now()
				other.pass()
				other.pass()
				if waited := time.Since(began); waited > 0 {
					t.Errorf("waited %v for another consumer's kernel of %v", waited, stall)
				}
			})
		})
	}
}
