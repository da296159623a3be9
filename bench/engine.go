package bench

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tierstore/tierstore/tiered"
)

// engine stands in for an inference server: a store, a model and one consumer.
type engine struct {
	*suite
	store    *tiered.Store
	model    *tiered.Model
	consumer *tiered.Consumer
	order    []tiered.GroupInfo
}

// roomy returns a budget that holds the whole model with room to spare.
func (s *suite) roomy() int64 { return s.info.Bytes + s.info.Bytes/4 + 64*mebibyte }

// withEngine opens a store with the given budgets, raised to the least that works, and loads the model.
func (s *suite) withEngine(ctx context.Context, vramBudget, ramBudget int64, do func(*engine) error) (err error) {
	e := &engine{suite: s}
	opts := tiered.Options{Backend: s.Device, VRAM: max(vramBudget, 4*mebibyte), RAM: max(ramBudget, 2*mebibyte), Pack: s.packs != "", CacheDir: cmp.Or(s.packs, s.CacheDir), CacheSize: s.CacheSize}
	opts.Socket = s.socket
	if e.store, err = tiered.Open(opts); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, e.store.Close()) }()
	if e.model, err = e.store.LoadWith(ctx, s.Path, tiered.LoadOptions{Groups: s.groups}); err != nil {
		return err
	}
	if least := e.model.LeastBudget(); least > vramBudget {
		if err := e.store.SetVRAM(ctx, least); err != nil {
			return err
		}
	}
	e.consumer, e.order = e.store.Consumer(s.stream), e.model.Info().Groups
	return do(e)
}

// pass acquires each group in turn, computes on it, and waits for the stream as
// sampling a token would. It returns the bytes uploaded for it.
func (e *engine) pass(ctx context.Context, compute time.Duration) (uploaded int64, err error) {
	for _, g := range e.order {
		lease, err := e.consumer.Acquire(ctx, e.model, g.Name)
		if err != nil {
			return 0, err
		}
		if compute > 0 {
			err = e.Device.Compute(e.stream, compute, 0, 0, 0)
		}
		if err := errors.Join(err, lease.Release()); err != nil {
			return 0, err
		}
		n, _ := lease.Moved()
		uploaded += n
	}
	return uploaded, e.consumer.Sync(ctx)
}

// passes returns the mean seconds and uploaded bytes of n passes.
func (e *engine) passes(ctx context.Context, n int, compute time.Duration) (seconds, uploaded float64, err error) {
	began := time.Now()
	for range n {
		bytes, err := e.pass(ctx, compute)
		if err != nil {
			return 0, 0, err
		}
		uploaded += float64(bytes)
	}
	return time.Since(began).Seconds() / float64(n), uploaded / float64(n), nil
}

// steady is passes after one more, which takes up whatever was fetched ahead while the engine stood still.
func (e *engine) steady(ctx context.Context, compute time.Duration) (seconds, uploaded float64, err error) {
	if _, err := e.pass(ctx, compute); err != nil {
		return 0, 0, err
	}
	return e.passes(ctx, timedPasses, compute)
}

const (
	warmUpPasses = 3
	timedPasses  = 4
)

// quietLink returns the link's speed once the engine's fetches ahead have left it.
func (e *engine) quietLink() (float64, error) {
	for before := uint64(1); ; time.Sleep(20 * time.Millisecond) {
		now := uint64(e.store.Stats().UploadTime)
		if now == before {
			return e.linkSpeed()
		}
		before = now
	}
}
