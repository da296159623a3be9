package tiered_test

import (
	"errors"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var errInjected = errors.New("injected fault")

func TestEachDeviceCallFailsInTurn(t *testing.T) {
	t.Parallel()
	f := transformer(t, unit, 2, 1)
	for _, call := range []string{
		"Reserve", "Unreserve", "Create", "Destroy", "Map", "Unmap", "Pin",
		"NewStream", "NewEvent", "Record", "Wait", "Await", "Time", "Upload", "Download",
	} {
		t.Run(call, func(t *testing.T) {
			// Every early call, and a sample of the later ones.
			for nth := int64(1); ; nth += 1 + nth/8 {
				var failed bool
				if !t.Run("", func(t *testing.T) { failed = surviveFault(t, f, call, nth) }) || !failed {
					return
				}
			}
		})
	}
}

// surviveFault takes a model through its life while the nth call of a kind
// fails, and reports whether it came to that. One retry must be enough.
func surviveFault(t *testing.T, f *fixture, call string, nth int64) bool {
	var countdown atomic.Int64
	dev := newSim(t, vram.SimOptions{Fault: func(name string) error {
		if name == call && countdown.Add(-1) == 0 {
			return errInjected
		}
		return nil
	}})
	retrying := func(do func() error) {
		t.Helper()
		if err := do(); err != nil {
			wantError(t, err, errInjected)
			noError(t, do())
		}
	}
	name := "model.layers.1.attn.weight"
	own := newBuffer(t, dev, int64(len(f.data[name])))
	r, ctx := newRig(t, f, tiered.Options{Backend: dev, VRAM: 3 * unit, RAM: 16 * unit}), t.Context()
	noError(t, r.model.Unload(ctx))

	countdown.Store(nth)
	defer countdown.Store(0)
	retrying(func() (err error) { r.model, err = r.store.Load(ctx, f.path); return err })
	for range 2 {
		for _, g := range r.model.Info().Groups {
			retrying(func() error { return r.try(ctx, g.Name) })
		}
	}
	retrying(func() error {
		return r.consumer.Copy(ctx, r.model, tiered.Target{Part: tiered.Part{Tensor: name}, Device: own.ptr, Size: int64(len(own.host))})
	})
	retrying(func() error { return r.model.Pin(ctx, layer(0)) })
	retrying(func() error { return r.model.Unload(ctx) })
	failed := countdown.Swap(0) <= 0
	noError(t, own.expect(r.stream, f.data[name]))
	return failed
}

// The simulator reports the addresses that Close leaves.
func TestUndoingAFailureFailsToo(t *testing.T) {
	var failing atomic.Bool
	r := slotRig(t, 1, 1, vram.SimOptions{Fault: func(call string) error {
		if failing.Load() && (call == "Map" || call == "Unreserve") {
			return errInjected
		}
		return nil
	}})
	failing.Store(true)
	wantError(t, r.try(t.Context(), layer(0)), errInjected)
	_, err := r.store.LoadWith(t.Context(), r.path, tiered.LoadOptions{Name: r.model.Name()})
	wantError(t, err, tiered.ErrArgument, errInjected.Error())
	failing.Store(false)
	r.use(layer(0))
}

func TestOthersTookTheDevicesMemory(t *testing.T) {
	r := slotRig(t, 2, 2, vram.SimOptions{Memory: 2 * unit})
	engine, err := vram.Alloc(r.dev, unit)
	noError(t, err)
	wantError(t, r.try(t.Context(), layer(0), layer(1)), tiered.ErrOutOfMemory, "lower the VRAM budget")
	noError(t, engine.Free())
	r.use(layer(0), layer(1))
}

func TestFailedPinningIsSlowerButRight(t *testing.T) {
	var attempts atomic.Uint64
	r := slotRig(t, 3, 1, vram.SimOptions{Fault: func(call string) error {
		if call == "Pin" {
			attempts.Add(1)
			return errInjected
		}
		return nil
	}})
	r.pass()
	r.pass()
	if s := r.store.Stats(); s.PinFailures == 0 || s.PinFailures != attempts.Load() || s.FallbackDispatches < s.UploadOps {
		t.Errorf("after %d failures to pin: %v", attempts.Load(), s)
	}
}

func TestReleaseFailsDuringACapture(t *testing.T) {
	var capturing atomic.Bool
	r := slotRig(t, 2, 1, vram.SimOptions{Fault: func(call string) error {
		if call == "Record" && capturing.Load() {
			return vram.ErrCapturing
		}
		return nil
	}})
	l := r.acquire(layer(0))
	capturing.Store(true)
	wantError(t, l.Release(), vram.ErrCapturing)
	capturing.Store(false)
	noError(t, r.verify(t.Context(), l))
	noError(t, l.Release())
}

func TestAReleaseThatCannotBeMarkedWaitsForItsKernel(t *testing.T) {
	var failing atomic.Bool
	r := slotRig(t, 2, 1, vram.SimOptions{Fault: func(call string) error {
		if call == "Record" && failing.CompareAndSwap(true, false) {
			return errInjected
		}
		return nil
	}})
	seen, next, l := newBuffer(t, r.dev, unit), r.another(), r.acquire(layer(0))
	w, err := l.Tensor(layer(0) + ".weight")
	noError(t, errors.Join(err, r.dev.Compute(r.stream, 60*time.Millisecond, seen.ptr, w.Ptr, unit)))
	failing.Store(true)
	noError(t, l.Release())
	next.use(layer(1))
	noError(t, seen.expect(r.stream, r.data[w.Name]))
}

func TestAFileChangesWhileServed(t *testing.T) {
	impostor := func(t *testing.T) string {
		return writeFixture(t, 99, u8("layers.0.weight", unit), u8("layers.1.weight", unit), u8("layers.2.weight", unit)).path
	}
	for name, c := range map[string]struct {
		change func(t *testing.T, path string) error
		want   error
	}{
		"truncated": {func(_ *testing.T, path string) error { return os.Truncate(path, unit) }, tiered.ErrChanged},
		"overwritten": {func(t *testing.T, path string) error {
			other, err := os.ReadFile(impostor(t))
			return errors.Join(err, os.WriteFile(path, other, 0o600))
		}, tiered.ErrChanged},
		"replaced": {func(t *testing.T, path string) error { return os.Rename(impostor(t), path) }, nil},
		"deleted":  {func(_ *testing.T, path string) error { return os.Remove(path) }, nil},
	} {
		for _, device := range []string{"sim", "none"} {
			t.Run(name+" on "+device, func(t *testing.T) {
				f := evenLayers(t, 3, unit)
				// File times are coarse: a change in the tick of the writing might not show.
				noError(t, os.Chtimes(f.path, time.Time{}, time.Now().Add(-time.Hour)))
				r := newRig(t, f, tiered.Options{Device: device, VRAM: unit, RAM: leastRAM})
				held := r.acquire(layer(0))
				noError(t, c.change(t, f.path))
				noError(t, errors.Join(r.verify(t.Context(), held), held.Release()))
				for range 2 {
					wantError(t, r.try(t.Context(), layer(2)), c.want)
				}
				target := tiered.Target{Part: tiered.Part{Tensor: "layers.1.weight"}, Host: make([]byte, unit)}
				wantError(t, r.consumer.Copy(t.Context(), r.model, target), c.want)
			})
		}
	}
}
