package vram_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/cuda/cudatest"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

const illegalAddress = 700

var (
	newEventCall = cudatest.OK("cuEventCreate")
	soundProbe   = cudatest.Within(newEventCall, cudatest.OK("cuEventQuery"), cudatest.OK("cuEventDestroy_v2"))
)

func openScripted(t *testing.T, s *cudatest.Script, device int) vram.Device {
	t.Helper()
	s.Expect(device, cudatest.Retain)
	s.Expect(device, cudatest.Within(cudatest.OK("cuMemGetAllocationGranularity"))...)
	dev, err := vram.OpenGPU(s.Driver, device)
	check(t, err)
	t.Cleanup(func() {
		s.Expect(device, cudatest.Release)
		check(t, dev.Close())
		// A second release, or a probe, would be out of the script.
		check(t, dev.Close())
		dev.Health()
	})
	return dev
}

func TestAProbeLeavesASoundDeviceHealthy(t *testing.T) {
	onEachDevice(t, func(t *testing.T, dev vram.Device) {
		before := dev.Health()
		if after := dev.Health(); after != before || after.Health != stats.Healthy {
			t.Errorf("the report went from %+v to %+v", before, after)
		}
	})
}

func TestRefusalsOnlyCount(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	dev := openScripted(t, s, 0)
	s.Expect(0, cudatest.Within(cudatest.OK("cuMemCreate").Fails(cuda.OutOfMemory))...)
	s.Expect(0, cudatest.Within(cudatest.OK("cuMemHostRegister_v2").Fails(1))...)
	s.Expect(0, cudatest.Within(cudatest.OK("cuStreamIsCapturing").Fails(cuda.CaptureUnsupported))...)
	s.Expect(0, soundProbe...)
	if _, err := dev.Create(unit); !errors.Is(err, vram.ErrOutOfMemory) {
		t.Errorf("Create: %v", err)
	}
	if dev.Pin(nil) == nil {
		t.Error("Pin succeeded")
	}
	if err := dev.Record(1, 0); !errors.Is(err, vram.ErrCapturing) {
		t.Errorf("Record: %v", err)
	}
	if got := dev.Health(); got != (stats.HealthReport{Health: stats.Healthy, FailedCalls: 3}) {
		t.Errorf("got %+v", got)
	}
}

func TestAFenceThatCannotBeSeenLosesTheDevice(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	stream := vram.Attach(openScripted(t, s, 0), 0, stats.New(nil))
	s.Expect(0, cudatest.Within(newEventCall)...)
	s.Expect(0, cudatest.Within(cudatest.OK("cuStreamIsCapturing"), cudatest.OK("cuEventRecord"))...)
	fence, err := stream.Fence()
	check(t, err)

	refused := cudatest.Push.Fails(1)
	s.Expect(0, refused, refused, refused, refused, refused) // a poll, three tries, and freeing the event
	if err := fence.Wait(t.Context()); !errors.Is(err, vram.ErrLost) || !strings.Contains(err.Error(), "cuCtxPushCurrent") {
		t.Errorf("got %v", err)
	}
	check(t, stream.Close())
}

func TestIdleStoresOnTwoGPUs(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	openStore := func(device int) *tiered.Store {
		dev := openScripted(t, s, device)
		s.Expect(device, cudatest.Within(cudatest.OK("cuMemGetInfo_v2"))...)
		store, err := tiered.Open(tiered.Options{Backend: dev, VRAM: 64 << 20, RAM: 64 << 20})
		check(t, err)
		t.Cleanup(func() { check(t, store.Close()) })
		return store
	}
	first, neighbour, other := openStore(0), openStore(0), openStore(1)

	s.Expect(0, cudatest.Within(newEventCall.Fails(illegalAddress))...)
	state, cause := first.Health()
	if state != stats.Lost || !errors.Is(cause, tiered.ErrDeviceLost) {
		t.Fatalf("the store is %s: %v", state, cause)
	}
	if err := neighbour.SetRAM(t.Context(), 32<<20); !errors.Is(err, cause) {
		t.Errorf("a store on the same device gave %v", err)
	}
	if _, err := vram.OpenGPU(s.Driver, 0); !errors.Is(err, cause) || errors.Is(err, vram.ErrNoDevice) {
		t.Errorf("opening it again gave %v", err)
	}
	s.Expect(1, soundProbe...)
	if got := other.Stats(); got.Health != stats.Healthy || got.FailedCalls != 0 {
		t.Errorf("the store on the other device: %v", got)
	}
}
