package kernel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/internal/nvrtc/nvrtctest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

func TestDecoderFallsBackToPTX(t *testing.T) {
	unknown := errors.New("unknown architecture")
	for why, with := range map[error]compiler{
		nvrtc.ErrNotFound: nil,
		unknown:           fakeCompiler{before: func(nvrtc.Program) error { return unknown }},
		errRejected:       fakeCompiler{},
	} {
		r := newRig(t, t.TempDir(), with)
		r.device.refuse = func(image []byte) error {
			if !bytes.Equal(image, decodePTX) {
				return errRejected
			}
			return nil
		}
		d, err := r.decoder()
		must(t, err)
		if !strings.HasPrefix(d.Origin, "embedded PTX") || !strings.Contains(d.Origin, why.Error()) {
			t.Errorf("for %v, the origin is %s", why, d.Origin)
		}
		must(t, d.Close())
	}
}

func TestNoDecoder(t *testing.T) {
	r := newRig(t, t.TempDir(), nil)
	r.device.refuse = func([]byte) error { return errRejected }
	_, err := r.decoder()
	is(t, err, nvrtc.ErrNotFound)
	is(t, err, errRejected)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = newDecoder(ctx, r.device, r.counters, func() (toolchain, error) { return toolchain{}, nvrtc.ErrNotFound })
	is(t, err, context.Canceled)
}

func TestLaunchCounts(t *testing.T) {
	r := newRig(t, t.TempDir(), nil)
	d, err := r.decoder()
	must(t, err)
	must(t, d.Launch(7, 100, 200, 3, 2*8192+33))
	must(t, d.Launch(7, 100, 200, 0, 0))
	for _, pieces := range []int{-1, math.MaxInt32 + 1} {
		equal(t, "refused", d.Launch(7, 100, 200, pieces, 0) != nil, true)
	}
	equal(t, "launches", fmt.Sprint(r.device.launches), "[7 3 256 [100 200]]")
	r.device.fail = errRejected
	is(t, d.Launch(7, 100, 200, 1, 1), errRejected)

	must(t, d.Close())
	must(t, d.Close())
	is(t, d.Launch(7, 100, 200, 1, 1), errClosed)
	got := r.counters.Snapshot()
	equal(t, "snapshot", got, stats.Snapshot{
		Device: got.Device, Elapsed: got.Elapsed, Health: got.Health, KernelLaunches: 1, KernelParameterBytes: 16, ElementsLaunched: 2*8192 + 33,
		ThreadSlotsScheduled: 3 * 256, ThreadSlotsWasted: 256 - 2, OccupancySumPPM: 750000, OccupancyMeasured: 1,
	})
}

func TestUnknownOccupancyIsUnmeasured(t *testing.T) {
	r := newRig(t, t.TempDir(), nil)
	r.device.fail = errRejected
	d, err := r.decoder()
	must(t, err)
	r.device.fail = nil
	must(t, d.Launch(0, 0, 0, 1, 1))
	must(t, d.Close())
	equal(t, "unmeasured", r.counters.Snapshot().OccupancyUnmeasured, 1)
}

// BenchmarkDecoderStart leaves out loading NVRTC, and the driver's share.
func BenchmarkDecoderStart(b *testing.B) {
	library, shared := nvrtctest.Any(b), b.TempDir()
	dev := &fakeDevice{refuse: func([]byte) error { return nil }, loaded: map[uintptr][]byte{}}
	start := func(b *testing.B, dir string) {
		c := stats.New(nil)
		tools := toolchain{library, 90, folder{nvme.NewCache(nvme.CacheOptions{Dir: dir}, c), &c.KernelCache}}
		d, err := newDecoder(b.Context(), dev, c, func() (toolchain, error) { return tools, nil })
		if err != nil || d.Close() != nil {
			b.Fatal(err)
		}
	}
	b.Run("compiled", func(b *testing.B) {
		for b.Loop() {
			start(b, b.TempDir())
		}
	})
	b.Run("cached", func(b *testing.B) {
		start(b, shared)
		for b.Loop() {
			start(b, shared)
		}
	})
}
