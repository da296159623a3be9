package vram_test

import (
	"errors"
	"runtime"
	"testing"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/cuda/cudatest"
	"github.com/tierstore/tierstore/vram"
)

const perThreadStream = 2

var isCapturing = cudatest.OK("cuStreamIsCapturing")

// orderings are the calls that order a stream, by their names in the driver.
var orderings = map[string]func(vram.Device, vram.StreamID) error{
	"cuEventRecord":       func(dev vram.Device, s vram.StreamID) error { return dev.Record(1, s) },
	"cuStreamWaitEvent":   func(dev vram.Device, s vram.StreamID) error { return dev.Wait(s, 1) },
	"cuStreamSynchronize": vram.Device.Sync,
}

// Any call after the question would spoil the graph, and is not in the script.
func TestNoOrderingTouchesACapture(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	dev := openScripted(t, s, 0)
	for name, call := range orderings {
		s.Expect(0, cudatest.Within(isCapturing)...)
		if err := call(dev, cudatest.CapturingStream); !errors.Is(err, vram.ErrCapturing) {
			t.Errorf("%s on a capturing stream: %v", name, err)
		}
		s.Expect(0, cudatest.Within(isCapturing.Fails(cuda.CaptureImplicit))...)
		if err := call(dev, 0); !errors.Is(err, vram.ErrCapturing) {
			t.Errorf("%s on the default stream, beside a blocking one that is capturing: %v", name, err)
		}
	}
}

func TestNoOrderingDependsOnTheThread(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	dev := openScripted(t, s, 0)
	for name, call := range orderings {
		s.Expect(0, cudatest.Within(isCapturing, cudatest.OK(name))...)
		check(t, call(dev, perThreadStream))
	}
}

func TestReservedAddressesCanBeMapped(t *testing.T) {
	t.Parallel()
	s := cudatest.New(t)
	dev := openScripted(t, s, 0)
	s.Expect(0, cudatest.Within(cudatest.OK("cuMemAddressReserve"))...)
	granule := dev.Info().Granule
	if at, err := dev.Reserve(granule); err != nil || int64(at)%granule != 0 {
		t.Errorf("got %#x, %v; want a multiple of %#x", at, err, granule)
	}
}

func TestAnEnginesPerThreadStreamIsOrderedFromOtherThreads(t *testing.T) {
	dev := open(t, "cuda:0")
	driver, err := cuda.Load(cuda.Library)
	check(t, err)
	engine, err := driver.Open(0)
	check(t, err)
	module, err := engine.LoadModule(vram.ComputePTX)
	check(t, err)
	defer func() { check(t, errors.Join(engine.UnloadModule(module), engine.Close())) }()
	compute, err := engine.Function(module, "compute")
	check(t, err)

	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	elsewhere := func(do func() error) {
		done := make(chan error)
		go func() { done <- do() }()
		check(t, <-done)
	}
	src, early, late := alloc(t, dev, page), alloc(t, dev, page), alloc(t, dev, page)
	before, after := noise(t, dev, page), noise(t, dev, page)
	copies, e := newStream(t, dev), newEvent(t, dev)

	check(t, errors.Join(dev.Compute(copies, slow, 0, 0, 0), dev.Upload(copies, src, before), dev.Record(e, copies)))
	elsewhere(func() error { return dev.Wait(perThreadStream, e) })
	check(t, engine.Launch(perThreadStream, compute, 16, 512, 0, uint64(early), uint64(src), page))
	check(t, engine.Launch(perThreadStream, compute, 16, 512, uint64(slow), uint64(late), uint64(src), page))
	elsewhere(func() error { return dev.Record(e, perThreadStream) })
	check(t, errors.Join(dev.Wait(copies, e), dev.Upload(copies, src, after), engine.Sync(perThreadStream)))
	expect(t, dev, copies, early, before)
	expect(t, dev, copies, late, before)
}
