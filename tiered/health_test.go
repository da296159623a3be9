package tiered_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var errFellOff = fmt.Errorf("it fell off the bus (%w)", vram.ErrLost)

// losable returns a simulator's options, and a switch that makes all its calls fail.
func losable() (vram.SimOptions, *atomic.Bool) {
	gone := new(atomic.Bool)
	return vram.SimOptions{Fault: func(string) error {
		if gone.Load() {
			return errFellOff
		}
		return nil
	}}, gone
}

func wantHealth(t *testing.T, s *tiered.Store, want stats.Health, cause error) {
	t.Helper()
	if got, err := s.Health(); got != want || !errors.Is(err, cause) {
		t.Fatalf("the device is %s (%v), want %s (%v)", got, err, want, cause)
	}
}

func TestALossWakesWaitersAndSparesOtherDevices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim, gone := losable()
		r, elsewhere := slotRig(t, 4, 2, sim), slotRig(t, 2, 1, vram.SimOptions{})
		held, busy := r.acquire(layer(0)), r.acquire(layer(1))
		noError(t, r.dev.Compute(r.stream, time.Hour, 0, 0, 0))
		noError(t, busy.Release())
		forLoad, forRoom := r.another().request(layer(2)), r.another().request(layer(3))
		forLoad.mustWait()
		forRoom.mustWait()
		wantHealth(t, r.store, stats.Healthy, nil)

		began := time.Now()
		gone.Store(true)
		wantHealth(t, r.store, stats.Lost, errFellOff)
		wantError(t, forLoad.outcome(), errFellOff)
		wantError(t, forRoom.outcome(), errFellOff, "restart")
		noError(t, errors.Join(held.Release(), r.store.Close()))
		if waited := time.Since(began); waited > time.Second {
			t.Errorf("Close waited %v for work on a lost device", waited)
		}

		elsewhere.pass()
		wantHealth(t, elsewhere.store, stats.Healthy, nil)
	})
}

func TestNewCallsFailOnALostDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sim, gone := losable()
		f, ctx := evenLayers(t, 2, unit), t.Context()
		r := newRig(t, f, tiered.Options{Backend: newSim(t, sim), VRAM: 2 * unit, RAM: ampleRAM, CacheDir: t.TempDir()})
		r.pass()
		held := r.acquire(layer(0))
		tensor, err := held.Tensor(layer(0) + ".weight")
		noError(t, err)
		draft, err := r.consumer.Begin(ctx, "k", r.model.Info().Tensors)
		noError(t, err)

		gone.Store(true)
		if s := r.store.Stats(); s.Health != stats.Lost || s.FailedCalls != 1 || !strings.Contains(s.String(), "fell off") {
			t.Errorf("an idle store's snapshot: %v", s)
		}
		gone.Store(false) // a loss is for good
		synctest.Wait()

		second := func(_ any, err error) error { return err }
		for name, err := range map[string]error{
			"Open":     second(tiered.Open(tiered.Options{Backend: r.dev})),
			"Load":     second(r.store.Load(ctx, f.path)),
			"Acquire":  second(r.consumer.Acquire(ctx, r.model, layer(0))),
			"Prefetch": r.consumer.Prefetch(ctx, r.model, layer(1)),
			"Copy":     r.consumer.Copy(ctx, r.model),
			"Sync":     r.consumer.Sync(ctx),
			"ReadAt":   held.ReadAt(ctx, make([]byte, 1), tensor, 0),
			"Pin":      r.model.Pin(ctx),
			"Wake":     r.model.Wake(ctx),
			"Sleep":    r.model.Sleep(ctx, stats.RAM),
			"SetVRAM":  r.store.SetVRAM(ctx, unit),
			"Commit":   draft.Commit(ctx),
		} {
			if !errors.Is(err, tiered.ErrDeviceLost) || !errors.Is(err, errFellOff) {
				t.Errorf("%s gave %v", name, err)
			}
		}
		if r.consumer.TryAcquire(r.model, layer(0)) != nil {
			t.Error("TryAcquire gave a lease")
		}
		noError(t, errors.Join(held.Release(), r.model.Unload(ctx)))
	})
}

func TestAnEnginesIllegalAddressLosesTheDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, err := vram.Open("sim")
		noError(t, err)
		t.Cleanup(func() { wantError(t, dev.Close(), vram.ErrLost, "illegal address") })
		r := newRig(t, evenLayers(t, 2, unit), tiered.Options{Backend: dev, VRAM: 2 * unit, RAM: ampleRAM})
		l := r.acquire(layer(0))
		unmapped, err := dev.Reserve(unit)
		noError(t, err)
		noError(t, dev.Compute(r.stream, time.Millisecond, unmapped, unmapped+1, 1))
		wantError(t, r.consumer.Sync(t.Context()), tiered.ErrDeviceLost, "illegal address")
		wantHealth(t, r.store, stats.Lost, tiered.ErrDeviceLost)
		noError(t, errors.Join(l.Release(), dev.Unreserve(unmapped, unit)))
	})
}

// Whichever call meets the loss, the rig's Close must succeed and leave nothing behind.
func TestTheDeviceIsLostAtEachCallInTurn(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fixture *fixture
		opts    tiered.Options
	}{
		"raw":    {transformer(t, unit, 2, 1), tiered.Options{VRAM: 3 * unit, RAM: 16 * unit}},
		"packed": {gaussian(t, 3, 4*unit), tiered.Options{VRAM: 12 * unit, RAM: ampleRAM, Pack: true, CacheDir: t.TempDir()}},
	} {
		for nth, lost := int64(1), true; lost; nth += 1 + nth/6 {
			lost = false
			t.Run(fmt.Sprint(name, nth), func(t *testing.T) { lost = loseAt(t, c.fixture, c.opts, nth) })
		}
	}
}

// loseAt loses the device at its nth call, and reports whether it came to that.
func loseAt(t *testing.T, f *fixture, opts tiered.Options, nth int64) bool {
	var armed atomic.Bool
	var calls atomic.Int64
	opts.Backend = newSim(t, vram.SimOptions{Fault: func(string) error {
		if armed.Load() && calls.Add(1) >= nth {
			return errFellOff
		}
		return nil
	}})
	r := newRig(t, f, opts)
	if opts.Pack {
		noError(t, r.model.Pack(t.Context(), nil))
	}
	armed.Store(true)
	for range 2 {
		for _, g := range r.model.Info().Groups {
			l, err := r.consumer.Acquire(t.Context(), r.model, g.Name)
			if err != nil {
				wantError(t, err, errFellOff)
				return true
			}
			noError(t, l.Release())
		}
	}
	return calls.Load() >= nth
}
