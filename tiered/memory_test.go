package tiered_test

import (
	"errors"
	"testing"

	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestDefaultRAMIsHalfOfWhatTheLimitsLeave(t *testing.T) {
	mem, err := sysinfo.Memory()
	noError(t, err)
	r := newRig(t, evenLayers(t, 1, 1), tiered.Options{Device: "sim"})
	// What is free changes under the test. The limit does not.
	if got := r.store.Stats().RAMBudget; got > mem.Total/2 || got < mem.Available/4 {
		t.Errorf("the budget is %d, under %+v", got, mem)
	}
}

// unpinnable has the device itself refuse each pin, as one of memory that is pinned already.
type unpinnable struct{ vram.Device }

func (d unpinnable) Pin(mem []byte) error {
	if err := d.Device.Pin(mem); err != nil {
		return err
	}
	return errors.Join(d.Device.Pin(mem), d.Unpin(mem))
}

func TestARefusedPinHarmsNoLaterCall(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		size := dev.Info().Granule
		seen := newBuffer(t, dev, size)
		r := newRig(t, evenLayers(t, 3, size), tiered.Options{Backend: unpinnable{dev}, VRAM: size, RAM: 64 * size})
		r.pass()
		r.pass()
		w, err := r.hold(layer(0)).Tensor("layers.0.weight")
		noError(t, err)
		noError(t, dev.Compute(r.stream, 0, seen.ptr, w.Ptr, size))
		noError(t, seen.expect(r.stream, r.data[w.Name]))
		if s := r.store.Stats(); s.PinFailures == 0 || s.FallbackDispatches == 0 || s.Health != stats.Healthy {
			t.Errorf("after refused pins: %v", s)
		}
	})
}

// integrated says that its memory is also the CPU's.
type integrated struct{ vram.Device }

func (d integrated) Info() vram.Info {
	info := d.Device.Info()
	info.Integrated = true
	return info
}

func TestAnIntegratedGPUGetsNoSecondCopyInRAM(t *testing.T) {
	for _, shared := range []bool{false, true} {
		dev := newSim(t, vram.SimOptions{})
		if shared {
			dev = integrated{dev}
		}
		r := newRig(t, transformer(t, unit, 4, 2), tiered.Options{Backend: dev, VRAM: 5 * unit, RAM: ampleRAM})
		for range 4 {
			r.pass()
		}
		if s := r.store.Stats(); shared != (s.RAMHits == 0) {
			t.Errorf("integrated %v: %v", shared, s)
		}
		noError(t, r.model.Sleep(t.Context(), stats.RAM))
		before := r.store.Stats()
		r.pass()
		if read := int64(r.store.Stats().Sub(before).NVMeBytes); shared != (read >= r.bytes) {
			t.Errorf("integrated %v: read %d of %d bytes again after a sleep in RAM", shared, read, r.bytes)
		}
	}
}
