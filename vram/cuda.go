package vram

import (
	"context"
	_ "embed"
	"encoding/hex"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/health"
	"github.com/tierstore/tierstore/stats"
)

//go:embed compute.ptx
var computePTX []byte

// CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
const (
	legacyStream    StreamID = 1
	perThreadStream StreamID = 2
)

// onAnyThread returns the stream to give the driver. The per-thread stream is
// another on each OS thread, and goroutines change threads. The legacy stream
// stands in for it: that waits for every thread's, and they wait for it.
func onAnyThread(s StreamID) uintptr {
	if s == perThreadStream {
		return uintptr(legacyStream)
	}
	return uintptr(s)
}

// gpu is a CUDA device.
type gpu struct {
	ctx   *cuda.Context
	info  Info
	clock eventClock

	probe struct {
		sync.Mutex
		closed bool
	}
	kernel struct {
		sync.Mutex
		module, compute uintptr
	}
}

func openCUDA(library string, ordinal int) (Device, error) {
	driver, err := cuda.Load(library)
	if errors.Is(err, cuda.ErrBroken) { // which comes with its own remedy
		return nil, fmt.Errorf("cuda:%d: %w: %w", ordinal, ErrNoDevice, err)
	}
	if err != nil {
		return nil, fmt.Errorf("cuda:%d: %w: %w; install NVIDIA's driver, or choose the device none or sim", ordinal, ErrNoDevice, err)
	}
	return openGPU(driver, ordinal)
}

func openGPU(driver *cuda.Driver, ordinal int) (Device, error) {
	name := fmt.Sprintf("cuda:%d", ordinal)
	ctx, err := driver.Open(ordinal)
	if errors.Is(err, ErrLost) {
		return nil, err
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %w", name, ErrNoDevice, err)
	}
	granule, err := ctx.Granule()
	if err != nil {
		return nil, errors.Join(err, ctx.Close())
	}
	return &gpu{
		ctx:   ctx,
		info:  Info{Name: name, Model: ctx.Name, UUID: hex.EncodeToString(ctx.UUID[:]), Granule: granule, GPU: ordinal, Integrated: ctx.Integrated},
		clock: eventClock{ctx: ctx},
	}, nil
}

// explain adds the matching sentinel to a driver error.
func explain(err error) error {
	if err == nil || errors.Is(err, ErrLost) {
		return err
	}
	switch failure, _ := errors.AsType[*cuda.Error](err); {
	case failure != nil && failure.Code == cuda.OutOfMemory:
		return fmt.Errorf("%w: %w", ErrOutOfMemory, err)
	case failure != nil && (failure.Code == cuda.CaptureUnsupported || failure.Code == cuda.CaptureImplicit):
		return ErrCapturing
	}
	return err
}

func as[T ~uintptr](v uintptr, err error) (T, error) { return T(v), explain(err) }

func (g *gpu) monitor() *health.Monitor               { return g.ctx.Health }
func (g *gpu) Alive() context.Context                 { return g.ctx.Health.Alive() }
func (g *gpu) Info() Info                             { return g.info }
func (g *gpu) Memory() (free, total int64, err error) { return g.ctx.Memory() }
func (g *gpu) Unreserve(at Ptr, size int64) error     { return g.ctx.Unreserve(uintptr(at), size) }
func (g *gpu) Create(size int64) (Handle, error)      { return as[Handle](g.ctx.Create(size)) }
func (g *gpu) Destroy(h Handle) error                 { return g.ctx.Destroy(uintptr(h)) }
func (g *gpu) Unmap(at Ptr, size int64) error         { return g.ctx.Unmap(uintptr(at), size) }
func (g *gpu) Pin(mem []byte) error                   { return g.ctx.Pin(mem) }
func (g *gpu) Unpin(mem []byte) error                 { return g.ctx.Unpin(mem) }
func (g *gpu) NewStream() (StreamID, error)           { return as[StreamID](g.ctx.NewStream()) }
func (g *gpu) DestroyStream(s StreamID) error         { return g.ctx.DestroyStream(uintptr(s)) }
func (g *gpu) Sync(s StreamID) error                  { return explain(g.ctx.Sync(onAnyThread(s))) }
func (g *gpu) NewEvent(timed bool) (Event, error)     { return as[Event](g.ctx.NewEvent(timed)) }
func (g *gpu) DestroyEvent(e Event) error             { return g.ctx.DestroyEvent(uintptr(e)) }
func (g *gpu) Time(e Event) (time.Duration, error)    { return g.clock.time(uintptr(e)) }

func (g *gpu) Health() stats.HealthReport {
	// One probe at a time is enough, and a driver that hangs then holds up only one caller.
	if g.ctx.Health.Lost() == nil && g.probe.TryLock() {
		if !g.probe.closed {
			_ = g.ctx.Probe() // the monitor has the outcome
		}
		g.probe.Unlock()
	}
	return g.ctx.Health.Report()
}

func (g *gpu) Reserve(size int64) (Ptr, error) {
	return as[Ptr](g.ctx.Reserve(size, g.info.Granule))
}

func (g *gpu) Map(at Ptr, size int64, h Handle) error {
	return explain(g.ctx.Map(uintptr(at), size, uintptr(h)))
}

func (g *gpu) Record(e Event, s StreamID) error {
	return explain(g.ctx.Record(uintptr(e), onAnyThread(s)))
}

func (g *gpu) Wait(s StreamID, e Event) error {
	return explain(g.ctx.Wait(onAnyThread(s), uintptr(e)))
}

func (g *gpu) Await(e Event, patience time.Duration) (bool, error) {
	return g.ctx.Await(uintptr(e), patience)
}

func (g *gpu) Upload(s StreamID, dst Ptr, src []byte) error {
	return g.ctx.Upload(onAnyThread(s), uintptr(dst), src)
}

func (g *gpu) Download(s StreamID, dst []byte, src Ptr) error {
	return g.ctx.Download(onAnyThread(s), dst, uintptr(src))
}

func (g *gpu) Compute(s StreamID, d time.Duration, dst, src Ptr, size int64) error {
	compute, err := g.computeKernel()
	if err != nil {
		return err
	}
	// Few enough blocks that all spin at once on any GPU.
	blocks, threads := uint32(1), uint32(1)
	if size > 0 {
		blocks, threads = 16, 512
	}
	return g.ctx.Launch(onAnyThread(s), compute, blocks, threads, uint64(max(d, 0)), uint64(dst), uint64(src), uint64(size))
}

func (g *gpu) Call(StreamID, func() error) error { return errors.ErrUnsupported }

func (g *gpu) computeKernel() (uintptr, error) {
	k := &g.kernel
	k.Lock()
	defer k.Unlock()
	var err error
	if k.module == 0 {
		k.module, err = g.ctx.LoadModule(computePTX)
	}
	if err == nil && k.compute == 0 {
		k.compute, err = g.ctx.Function(k.module, "compute")
	}
	return k.compute, err
}

func (g *gpu) Close() error {
	g.probe.Lock()
	defer g.probe.Unlock()
	if g.probe.closed { // a second release would take the engine's hold on the context
		return nil
	}
	g.probe.closed = true
	err := g.clock.close()
	if g.kernel.module != 0 {
		err = errors.Join(err, g.ctx.UnloadModule(g.kernel.module))
	}
	return errors.Join(err, g.ctx.Close())
}
