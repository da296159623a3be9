package tiered_test

import (
	"context"
	"errors"
	"flag"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

var stressSeed = flag.Uint64("seed", 0, "seed of TestRandomWorkload and TestModel; 0 picks one")

func TestRandomWorkload(t *testing.T) {
	const workers, steps = 32, 25
	seed := *stressSeed
	if seed == 0 {
		seed = rand.Uint64()
	}
	t.Logf("repeat with -seed %d", seed)
	onDevices(t, func(t *testing.T, dev vram.Device) {
		granule, random := dev.Info().Granule, rand.New(rand.NewPCG(seed, 0))
		seen := make([]*buffer, workers)
		for i := range seen {
			seen[i] = newBuffer(t, dev, 2*granule)
		}
		r := newRig(t, transformer(t, granule, 6, 4),
			tiered.Options{Backend: dev, VRAM: (4 + random.Int64N(6)) * granule, RAM: (4 + random.Int64N(6)) * granule})

		// Running out of time is how a deadlock shows.
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		group, ctx := errgroup.WithContext(ctx)
		var served atomic.Int64
		for i := range workers {
			w := &worker{rig: r.another(), Rand: rand.New(rand.NewPCG(seed, uint64(i+1))), seen: seen[i], groups: r.model.Info().Groups}
			group.Go(func() (err error) {
				for n := 0; n < steps && err == nil; n++ {
					err = w.step(ctx)
				}
				served.Add(w.served)
				return errors.Join(err, w.release(0))
			})
		}
		noError(t, group.Wait())
		if served.Load() < workers*steps/4 {
			t.Errorf("only %d of %d acquires were served", served.Load(), workers*steps)
		}
	}, "none")
}

type worker struct {
	*rig
	*rand.Rand
	seen   *buffer
	groups []tiered.GroupInfo
	held   []*tiered.Lease
	served int64
}

var errImpatient = errors.New("this caller gave up")

func (w *worker) pick() []string {
	names := make([]string, 1+w.IntN(3))
	for i := range names {
		names[i] = w.groups[w.IntN(len(w.groups))].Name
	}
	return names
}

func (w *worker) step(ctx context.Context) error {
	names := w.pick()
	for _, hint := range [][]string{names, w.pick(), nil} {
		if w.IntN(5) == 0 {
			if err := w.consumer.Prefetch(ctx, w.model, hint...); err != nil {
				return err
			}
		}
	}
	patience := ctx
	if w.IntN(4) == 0 {
		var cancel context.CancelFunc
		patience, cancel = context.WithTimeoutCause(ctx, time.Duration(w.Int64N(100<<w.IntN(12)))*time.Microsecond, errImpatient)
		defer cancel()
	}
	l, err := w.consumer.Acquire(patience, w.model, names...)
	switch {
	case errors.Is(err, errImpatient) && patience.Err() != nil,
		errors.Is(err, tiered.ErrTooLarge) && len(names) > 1,
		errors.Is(err, tiered.ErrBusy) && len(w.held) > 0:
		return w.release(0)
	case err != nil:
		return err
	}
	w.held, w.served = append(w.held, l), w.served+1
	switch w.IntN(3) {
	case 0:
		return w.releaseUnderKernel(l)
	case 1:
		return errors.Join(w.verify(ctx, l), w.release(0))
	default:
		return errors.Join(w.verify(ctx, w.held[0]), w.release(1))
	}
}

// releaseUnderKernel lets go of a lease that a queued kernel has yet to read.
func (w *worker) releaseUnderKernel(l *tiered.Lease) error {
	var largest tiered.Tensor
	for tensor := range l.Tensors() {
		if tensor.Bytes > largest.Bytes {
			largest = tensor
		}
	}
	return errors.Join(
		w.dev.Compute(w.stream, time.Duration(w.IntN(2000))*time.Microsecond, w.seen.ptr, largest.Ptr, largest.Bytes),
		w.release(0),
		w.seen.expect(w.stream, w.data[largest.Name]))
}

// release releases all but the newest few leases.
func (w *worker) release(keep int) (err error) {
	for ; len(w.held) > keep; w.held = w.held[1:] {
		err = errors.Join(err, w.held[0].Release())
	}
	return err
}
