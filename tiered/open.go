package tiered

import (
	"errors"
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/share/server"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Open opens a store. It takes memory only as weights are acquired.
func Open(opts Options) (*Store, error) {
	if opts.Backend != nil {
		dev := opts.Backend
		opts.Backend = nil
		return OpenOn(opts, dev)
	}
	devices, err := settings.OpenDevices(opts.Device, opts.VRAM)
	if err != nil {
		return nil, err
	}
	return open(opts, devices, func() error { return settings.CloseDevices(devices) })
}

// OpenOn is Open on devices that are open already, as [Options.Backend] is for one.
// They stay the caller's to close, after the store.
func OpenOn(opts Options, devices ...vram.Device) (*Store, error) {
	if opts.Backend != nil || opts.Device != "" {
		return nil, fmt.Errorf("%w: set Device or Backend, not both", ErrArgument)
	}
	return open(opts, devices, func() error { return nil })
}

func open(opts Options, devices []vram.Device, closeDevices func() error) (*Store, error) {
	budgets, err := opts.complete(devices)
	if err != nil {
		return nil, errors.Join(err, closeDevices())
	}
	labels, counted := settings.Labels(devices), make([]host.Device, len(devices))
	for i, dev := range devices {
		if i == 0 {
			counted[i] = count(dev, labels[i], stats.New(opts.Logger))
		} else {
			counted[i] = count(dev, labels[i], counted[0].Counters.Beside())
		}
	}
	s, err := newStore(opts, closeDevices, counted...)
	if err != nil {
		return nil, errors.Join(err, closeDevices())
	}
	engines := make([]*engine.Engine, len(devices))
	for i, port := range s.host.Ports {
		engines[i] = engine.New(labels[i], port, budgets[i], opts.Logger)
		s.on = append(s.on, engines[i])
	}
	s.roster.Use(s.on)
	s.server = server.New(s.roster, server.Options{Quota: opts.ClientVRAM, CacheSize: opts.CacheSize, Logger: opts.Logger})
	if err := s.start(opts, engines, slices.Min(budgets)); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func count(dev vram.Device, label string, c *stats.Counters) host.Device {
	c.SetDevice(label)
	c.WatchHealth(dev.Health)
	return host.Device{Device: dev, Counters: c}
}

// newStore returns a store that lacks only its backends.
func newStore(opts Options, closeDevices func() error, devices ...host.Device) (*Store, error) {
	r := roster.New(opts.reading(devices[0].Counters))
	h, err := host.New(r.Context(), host.Options{RAM: opts.RAM, Pack: opts.Pack, Cache: r.Cache, Logger: opts.Logger}, devices...)
	if err != nil {
		return nil, err
	}
	return &Store{core: &core{roster: r, host: h, undo: []func() error{closeDevices, h.Close}}}, nil
}

// start turns on what the options ask for beyond the budgets.
func (s *Store) start(opts Options, engines []*engine.Engine, leastBudget int64) error {
	for i, e := range engines {
		if opts.Pack { // the same on each, so that all take the same parcels
			if err := e.EnablePacking(pipeline.ScratchFor(leastBudget, e.Device().Info().Granule)); err != nil {
				return err
			}
		}
		if opts.LogEvery > 0 {
			stop := stats.StartLogger(s.host.Ports[i].Counters, opts.Logger, opts.LogEvery)
			s.undo = slices.Insert(s.undo, 1, func() error { stop(); return nil }) // its last record shows RAM freed
		}
	}
	if opts.Trace != nil {
		if _, err := s.Record(opts.Trace); err != nil {
			return err
		}
	}
	if opts.Socket != "" {
		return s.server.Listen(opts.Socket, opts.SocketGroup)
	}
	return nil
}
