package tiered_test

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// leastRAM is the smallest RAM budget. It holds staging chunks and no block.
const leastRAM = 64 << 10

func TestExactBytesPassAfterPass(t *testing.T) {
	t.Parallel()
	onDevices(t, func(t *testing.T, dev vram.Device) {
		granule := dev.Info().Granule
		f := transformer(t, granule, 8, 3)
		for _, budget := range []struct {
			name      string
			vram, ram int64 // in granules, of which the model has 25
		}{
			{"a quarter each", 6, 6},
			{"the least", 3, 3},
			{"RAM holds the rest", 8, 22},
			{"VRAM holds most", 22, 4},
		} {
			t.Run(budget.name, func(t *testing.T) {
				r := newRig(t, f, tiered.Options{Backend: dev, VRAM: budget.vram * granule, RAM: budget.ram * granule})
				for range 4 {
					r.pass()
				}
				if s := r.store.Stats(); s.VRAMEvictions+s.RAMEvictions == 0 || s.TotalAccesses() == 0 {
					t.Errorf("nothing was streamed: %v", s)
				}
			})
		}
	}, "none")
}

func TestSlowKernelSeesAllOfAReleasedGroup(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		for _, expert := range []bool{false, true} {
			for _, shared := range []bool{false, true} {
				for _, fromRAM := range []bool{false, true} {
					name := fmt.Sprintf("expert=%v,other_consumer=%v,from_ram=%v", expert, shared, fromRAM)
					t.Run(name, func(t *testing.T) { slowKernelInOneSlot(t, dev, expert, shared, fromRAM) })
				}
			}
		}
	})
}

func slowKernelInOneSlot(t *testing.T, dev vram.Device, expert, shared, fromRAM bool) {
	size := dev.Info().Granule
	opts := tiered.Options{Backend: dev, VRAM: size, RAM: leastRAM}
	if fromRAM {
		opts.RAM = 32 * size
	}
	seen := newBuffer(t, dev, size)
	reader := newRig(t, writeFixture(t, 1, u8("a", size), u8("b", size)), opts,
		tiered.Group{Name: "a", Expert: expert, Parts: []tiered.Part{{Tensor: "a"}}},
		tiered.Group{Name: "b", Expert: expert, Parts: []tiered.Part{{Tensor: "b"}}})
	next := reader
	if shared {
		next = reader.another()
	}
	for range 3 {
		reader.use("a")
		next.use("b")
	}

	lease := reader.acquire("a")
	a, err := lease.Tensor("a")
	noError(t, err)
	before := reader.store.Stats()
	noError(t, dev.Compute(reader.stream, 60*time.Millisecond, seen.ptr, a.Ptr, size))
	noError(t, lease.Release())
	next.use("b")

	noError(t, seen.expect(reader.stream, reader.data["a"]))
	if read := reader.store.Stats().Sub(before).NVMeBytes; fromRAM != (read == 0) {
		t.Errorf("read %d bytes from the file", read)
	}
}

func TestStagingOutlastsAModelThatWasOnlyCopiedFrom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, dev := writeFixture(t, 1, u8("row", 1<<20)), newSim(t, vram.SimOptions{})
		for _, leases := range []bool{false, true} {
			r, own := newRig(t, f, tiered.Options{Backend: dev, VRAM: 64 << 20, RAM: 64 << 20}), newBuffer(t, dev, f.bytes)
			noError(t, r.consumer.Copy(t.Context(), r.model, tiered.Target{Part: tiered.Part{Tensor: "row"}, Device: own.ptr, Size: f.bytes}))
			if leases {
				noError(t, r.model.Wake(t.Context()))
			}
			synctest.Wait() // a chunk is given back just after its copy has ended
			noError(t, r.model.Unload(t.Context()))
			if kept := r.store.Stats().RAMUsed; (kept == 0) != leases {
				t.Errorf("%d bytes of RAM stay, where weights were fetched: %t", kept, leases)
			}
		}
	})
}

func TestCopy(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		granule := dev.Info().Granule
		f := writeFixture(t, 1, u8("cube", 7, granule/512+3, 129), u8("scalar"), u8("empty", 0), u8("row", 4097))
		parts := []tiered.Part{
			{Tensor: "row"}, {Tensor: "cube"}, {Tensor: "scalar"}, {Tensor: "empty"},
			{Tensor: "cube", Slice: &tiered.Slice{Dim: 0, Start: 2, Stop: 5}},
			{Tensor: "cube", Slice: &tiered.Slice{Dim: 1, Start: 1, Stop: 100}},
			{Tensor: "cube", Slice: &tiered.Slice{Dim: 2, Start: 64, Stop: 127}},
			{Tensor: "cube", Slice: &tiered.Slice{Dim: 2, Start: 128, Stop: 129}},
			{Tensor: "cube", Slice: &tiered.Slice{Dim: 1, Start: 9, Stop: 9}},
		}
		// The device targets lie end to end, unaligned, so that any overrun shows.
		var targets []tiered.Target
		var all []byte
		own := newBuffer(t, dev, 4*f.bytes)
		for _, p := range parts {
			want := f.part(p)
			targets = append(targets,
				tiered.Target{Part: p, Host: make([]byte, len(want))},
				tiered.Target{Part: p, Device: own.ptr + vram.Ptr(len(all)), Size: int64(len(want))})
			all = append(all, want...)
		}
		r := newRig(t, f, tiered.Options{Backend: dev, VRAM: granule, RAM: granule})
		// Queued work writes the targets first, and Copy must come after it.
		noError(t, dev.Compute(r.stream, 30*time.Millisecond, own.ptr, own.ptr+vram.Ptr(2*f.bytes), f.bytes))
		noError(t, r.consumer.Copy(t.Context(), r.model, targets...))

		err := own.expect(r.stream, all)
		for _, target := range targets {
			if target.Host != nil {
				err = errors.Join(err, compare(fmt.Sprint(target.Tensor, target.Slice), target.Host, f.part(target.Part)))
			}
		}
		noError(t, err)
		if s := r.store.Stats(); s.VRAMPeak != 0 {
			t.Errorf("Copy took %d bytes of the VRAM budget", s.VRAMPeak)
		}
	}, "none")
}
