package tiered_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestABusyModelMakesWayForAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		all := []string{layer(0), layer(1)}
		a := newRig(t, evenLayers(t, 2, unit), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 2 * unit, RAM: ampleRAM})
		b := a.another()
		b.fixture = writeFixture(t, 9, a.tensors...)
		var err error
		b.model, err = b.store.Load(t.Context(), b.path)
		noError(t, err)

		// Requests for A overlap, so that it would never be idle if they were all let in.
		held := a.acquire(all...)
		other := b.request(all...)
		next := a.another().request(all...)
		next.mustWait()
		noError(t, held.Release())
		other.finish()
		next.finish()
	})
}

// interrupted counts the memory that it holds, and lets a test step in before each allocation.
type interrupted struct {
	vram.Device
	before  func() error
	handles atomic.Int64
}

func (d *interrupted) Create(size int64) (vram.Handle, error) {
	if err := d.before(); err != nil {
		return 0, err
	}
	h, err := d.Device.Create(size)
	if err == nil {
		d.handles.Add(1)
	}
	return h, err
}

func (d *interrupted) Destroy(h vram.Handle) error {
	d.handles.Add(-1)
	return d.Device.Destroy(h)
}

func TestALoadThatEndsMidwayLeaksNothing(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		granule := dev.Info().Granule
		f, all := evenLayers(t, 3, granule), []string{layer(0), layer(1), layer(2)}
		_, total, err := dev.Memory()
		noError(t, err)
		for _, want := range []error{tiered.ErrOutOfMemory, context.Canceled} {
			for nth := range int64(len(all)) {
				t.Run(want.Error(), func(t *testing.T) {
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					var calls atomic.Int64
					returned := make(chan struct{})
					d := &interrupted{Device: dev, before: func() (err error) {
						switch {
						case calls.Add(1) != nth+1:
						case errors.Is(want, context.Canceled):
							cancel()
							<-returned
						default:
							_, err = dev.Create((total/granule + 1) * granule) // the device's own refusal
						}
						return err
					}}
					t.Cleanup(func() { // after the store has closed
						if n := d.handles.Load(); n != 0 {
							t.Errorf("%d allocations are left", n)
						}
					})
					r := newRig(t, f, tiered.Options{Backend: d, VRAM: 3 * granule, RAM: 64 * granule})
					err := r.try(ctx, all...)
					close(returned)
					wantError(t, err, want)
					r.use(all...)
				})
			}
		}
	})
}

func TestAGroupThatIsSkippedIsCountedAsWaste(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, evenLayers(t, 3, unit), tiered.Options{Backend: newSim(t, vram.SimOptions{}), VRAM: 2 * unit, RAM: ampleRAM})
		passes := func(order ...int) stats.Snapshot {
			before := r.store.Stats()
			for range 6 {
				for _, i := range order {
					r.use(layer(i))
					settle()
				}
			}
			return r.store.Stats().Sub(before)
		}
		passes(0, 1, 2)
		if s := passes(0, 1, 2); s.PrefetchHits == 0 || s.PrefetchWastedBytes != 0 {
			t.Errorf("the order was not learned: %v", s)
		}
		if s := passes(0, 2); s.PrefetchWastedBytes == 0 {
			t.Errorf("no waste was counted: %v", s)
		}
		if s := passes(0, 2); s.BytesUploaded != 0 {
			t.Errorf("the new order fits, yet bytes still move: %v", s)
		}
	})
}

func TestAHundredConsumersYieldBetweenCalls(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		const layers = 8
		granule := dev.Info().Granule
		first := newRig(t, evenLayers(t, layers, granule), tiered.Options{Backend: dev, VRAM: 4 * granule, RAM: 64 * granule})
		var workers errgroup.Group
		for i := range 100 {
			r := first.another()
			workers.Go(func() error {
				l, err := r.consumer.Acquire(t.Context(), r.model, layer(i%layers))
				if err != nil {
					return err
				}
				runtime.Gosched()
				err = r.verify(t.Context(), l)
				runtime.Gosched()
				return errors.Join(err, l.Release())
			})
		}
		noError(t, workers.Wait())
		if h := dev.Health(); h.Health != stats.Healthy {
			t.Errorf("the device reports %+v", h)
		}
	})
}
