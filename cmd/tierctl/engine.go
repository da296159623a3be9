package main

import (
	"context"
	"errors"
	"time"

	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// engine stands in for an inference engine: it walks one model's groups, on a stream of its own.
type engine struct {
	store    *tiered.Store
	model    *tiered.Model
	info     *tiered.Info
	stream   vram.StreamID
	consumer *tiered.Consumer
}

// withEngine opens a store, loads the model at path, and closes all after use.
func (f *storeFlags) withEngine(ctx context.Context, con *console, path string, use func(*engine) error) error {
	return f.withStore(con, func(store *tiered.Store) error { return withEngineOn(ctx, con, store, path, use) })
}

// withEngineOn is withEngine for a store that is open already. The model stays in it.
func withEngineOn(ctx context.Context, con *console, store *tiered.Store, path string, use func(*engine) error) error {
	model, err := store.Load(ctx, path)
	if err != nil {
		return err
	}
	e := &engine{store: store, model: model, info: model.Info()}
	con.warn(e.info.Warnings...)
	if err := e.checkFit(); err != nil {
		return err
	}
	if e.stream, err = store.Device().NewStream(); err != nil {
		return err
	}
	e.consumer = store.Consumer(e.stream)
	return errors.Join(use(e), e.consumer.Close(), store.Device().DestroyStream(e.stream))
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

// pass leases each group in turn to visit, and then waits for the stream.
//
// Bytes count towards the pass that used them. The store's own counters would
// charge what is fetched ahead for the next pass to this one.
func (e *engine) pass(ctx context.Context, bar progress, visit func(*tiered.Lease) error) (pass, error) {
	var p pass
	before, start := e.store.Stats(), time.Now()
	for _, g := range e.info.Groups {
		if err := ctx.Err(); err != nil {
			return p, err
		}
		lease, err := e.consumer.Acquire(ctx, e.model, g.Name)
		if err != nil {
			return p, err
		}
		uploaded, read := lease.Moved()
		p.Uploaded += uploaded
		p.Read += read
		if err := errors.Join(visit(lease), lease.Release()); err != nil {
			return p, err
		}
		bar.add(g.Bytes)
	}
	err := e.consumer.Sync(ctx)
	p.Seconds = time.Since(start).Seconds()
	if !e.store.Device().Info().Host { // without a device, even a wasted fetch uploads nothing
		p.Uploaded += int64(e.store.Stats().Sub(before).PrefetchWastedBytes)
	}
	return p, err
}

// setup opens every report on a model in a store.
type setup struct {
	Model       string `json:"model"`
	Bytes       int64  `json:"bytes"`
	Device      string `json:"device"`
	DeviceModel string `json:"device_model"`
	VRAM        int64  `json:"vram_budget_bytes"`
	RAM         int64  `json:"ram_budget_bytes"`

	groups int
}

func (e *engine) setup() setup {
	dev, now := e.store.Device().Info(), e.store.Stats()
	return setup{e.info.Name, e.info.Bytes, dev.Name, dev.Model, now.VRAMBudget, now.RAMBudget, len(e.info.Groups)}
}

func (s setup) render(p *page) {
	p.linef("Model    %s, %s in %s", s.Model, size.Format(s.Bytes), count(s.groups, "group"))
	switch s.Device {
	case "none":
		p.linef("Device   none (weights stay in RAM)")
		p.linef("Budget   RAM %s", size.Format(s.RAM))
		return
	case "sim":
		p.linef("Device   sim (simulated in host memory: its timings are not a GPU's)")
	default:
		p.linef("Device   %s (%s)", s.Device, s.DeviceModel)
	}
	p.linef("Budgets  VRAM %s, RAM %s", size.Format(s.VRAM), size.Format(s.RAM))
}
