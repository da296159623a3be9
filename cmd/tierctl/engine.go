package main

import (
	"context"
	"errors"
	"iter"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// engine stands in for an inference engine: it walks one model's groups, with a replica on each device.
type engine struct {
	store    *tiered.Store
	model    *tiered.Model
	info     *tiered.Info
	compute  time.Duration // spent on each group
	replicas []*replica
}

// replica is the engine on one device, where it has a stream of its own.
type replica struct {
	engine   *engine
	view     *tiered.Store
	stream   vram.StreamID
	consumer *tiered.Consumer
	passes   []pass
	schedule *scheduled // nil if it takes leases
	porch    porch
}

// weights are a group's tensors while they are valid: a lease, or a turn.
type weights interface {
	Tensors() iter.Seq[tiered.Tensor]
	ReadAt(ctx context.Context, dst []byte, t tiered.Tensor, off int64) error
}

// withEngine opens a store, loads the model at path, and closes all after use.
func (f *storeFlags) withEngine(ctx context.Context, con *console, path string, use func(*engine) error) error {
	if f.schedule && f.trace != "" {
		return usagef("a trace records leases, and a schedule takes none; give --trace or --schedule, not both")
	}
	prepare := (*engine).checkFit
	if f.schedule {
		prepare = func(e *engine) error { return e.makeSchedules(ctx) }
	}
	return f.withStore(con, func(store *tiered.Store) error { return withPrepared(ctx, con, store, path, prepare, use) })
}

// withEngineOn is withEngine for leases from a store that is open already. The model stays in it.
func withEngineOn(ctx context.Context, con *console, store *tiered.Store, path string, use func(*engine) error) error {
	return withPrepared(ctx, con, store, path, (*engine).checkFit, use)
}

func withPrepared(ctx context.Context, con *console, store *tiered.Store, path string, prepare, use func(*engine) error) (err error) {
	model, err := store.Load(ctx, path)
	if err != nil {
		return err
	}
	e := &engine{store: store, model: model, info: model.Info()}
	con.warn(e.info.Warnings...)
	defer func() {
		for _, r := range e.replicas {
			err = errors.Join(err, r.close())
		}
	}()
	for _, device := range store.Devices() {
		if err := e.addReplica(device); err != nil {
			return err
		}
	}
	if err := prepare(e); err != nil {
		return err
	}
	return use(e)
}

func (r *replica) close() (err error) {
	if r.schedule != nil {
		err = r.schedule.Close()
	}
	return errors.Join(err, r.consumer.Close(), r.porch.close(), r.view.Device().DestroyStream(r.stream))
}

func (e *engine) addReplica(device string) error {
	view, err := e.store.On(device)
	if err != nil {
		return err
	}
	stream, err := view.Device().NewStream()
	if err == nil {
		e.replicas = append(e.replicas, &replica{engine: e, view: view, stream: stream, consumer: view.Consumer(stream)})
	}
	return err
}

func (e *engine) setup() setup {
	s := setupOf(e.store)
	s.Model, s.Bytes, s.groups = e.info.Name, e.info.Bytes, len(e.info.Groups)
	return s
}

// checkFit refuses, before any work, a model whose pass would fail halfway.
func (e *engine) checkFit() error { return e.setup().checkLeast(e.model.LeastBudget()) }

func (e *engine) packNow(ctx context.Context, con *console) error {
	bar := con.progress("packing", e.info.Bytes)
	defer bar.end()
	return e.model.Pack(ctx, bar.add)
}

// pass is what one walk over all the groups took.
type pass struct {
	Seconds  float64 `json:"seconds"`
	Uploaded int64   `json:"uploaded_bytes"`
	Read     int64   `json:"nvme_bytes"`
}

// pass runs one on all devices at once. Its bytes are their sums, and its time is the slowest one's.
func (e *engine) pass(ctx context.Context, bar progress, visit func(weights) error) (sum pass, err error) {
	running, ctx := errgroup.WithContext(ctx)
	for _, r := range e.replicas {
		running.Go(func() error {
			p, err := r.pass(ctx, bar, visit)
			r.passes = append(r.passes, p)
			return err
		})
	}
	err = running.Wait()
	for _, r := range e.replicas {
		p := r.passes[len(r.passes)-1]
		sum = pass{max(sum.Seconds, p.Seconds), sum.Uploaded + p.Uploaded, sum.Read + p.Read}
	}
	return sum, err
}

// pass leases each group in turn to visit, and then waits for the stream.
//
// Bytes count towards the pass that used them. The store's own counters would
// charge what is fetched ahead for the next pass to this one.
func (r *replica) pass(ctx context.Context, bar progress, visit func(weights) error) (pass, error) {
	if r.schedule != nil {
		return r.schedulePass(ctx, bar, visit)
	}
	var p pass
	e, dev := r.engine, r.view.Device()
	before, start := r.view.Stats(), time.Now()
	for _, g := range e.info.Groups {
		if err := ctx.Err(); err != nil {
			return p, err
		}
		lease, err := r.consumer.Acquire(ctx, e.model, g.Name)
		if err != nil {
			return p, err
		}
		uploaded, read := lease.Moved()
		p.Uploaded += uploaded
		p.Read += read
		if err = visit(lease); err == nil && e.compute > 0 {
			err = dev.Compute(r.stream, e.compute, 0, 0, 0)
		}
		if err := errors.Join(err, lease.Release()); err != nil {
			return p, err
		}
		bar.add(g.Bytes)
	}
	err := r.consumer.Sync(ctx)
	p.Seconds = time.Since(start).Seconds()
	if !dev.Info().Host { // without a device, even a wasted fetch uploads nothing
		p.Uploaded += int64(r.view.Stats().Sub(before).PrefetchWastedBytes)
	}
	return p, err
}
