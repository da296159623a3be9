package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/home"
	"github.com/tierstore/tierstore/internal/monitor"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/tiered"
)

// store is a store or, if whole is another, one device's view of that.
type store struct {
	*tiered.Store
	whole   *store
	dropped *leftovers   // the whole store's
	cleanUp func() error // closes what the store was given
}

func newStore(s *tiered.Store) *store {
	whole := &store{Store: s, dropped: new(leftovers), cleanUp: func() error { return nil }}
	whole.whole = whole
	return whole
}

func (*store) kind() string    { return "store" }
func (s *store) owner() *store { return s.whole }

func (s *store) free() error {
	if s != s.whole { // a view holds nothing
		return nil
	}
	err := s.Close()
	if premature(err) {
		return err
	}
	handles.removeAllOf(s)
	return errors.Join(err, s.cleanUp())
}

func openStore(o *storeOptions) (*store, error) {
	opts, err := o.tiered()
	if err != nil {
		return nil, err
	}
	devices, err := settings.OpenDevices(o.Device, opts.VRAM)
	if err != nil {
		return nil, err
	}
	s, closeTrace := newStore(nil), func() error { return nil }
	closeMetrics := func() error { return nil }
	s.cleanUp = sync.OnceValue(func() error { return errors.Join(closeMetrics(), closeTrace(), settings.CloseDevices(devices)) })
	var vramErr error
	opts.VRAM, vramErr = o.vram(settings.Smallest(devices))
	opts.ClientVRAM, err = settings.Quota(size.Size(o.ClientVRAM), devices)
	if err := cmp.Or(vramErr, err); err != nil {
		return nil, errors.Join(err, s.cleanUp())
	}
	if o.Trace != "" {
		file, err := trace.Create(o.Trace)
		if errors.Is(err, trace.ErrForeign) {
			err = badArgument("%w", err)
		}
		if err != nil {
			return nil, errors.Join(err, s.cleanUp())
		}
		opts.Trace, closeTrace = file, file.Close
	}
	if s.Store, err = tiered.OpenOn(opts, devices...); err != nil {
		return nil, errors.Join(err, s.cleanUp())
	}
	if o.VRAM.Percent > 0 && len(devices) > 1 { // so far, each has the smallest one's share
		if err := s.setBudgets(context.Background(), budgets{VRAM: o.VRAM}); err != nil {
			return nil, errors.Join(err, s.free())
		}
	}
	if o.Metrics != "" {
		web, err := monitor.Listen(o.Metrics, s.Store, slog.New(slog.DiscardHandler))
		if err != nil {
			return nil, errors.Join(badArgument("%w", err), s.free())
		}
		web.Enter(monitor.Ready)
		closeMetrics = web.Close
	}
	return s, nil
}

func (s *store) setBudgets(ctx context.Context, b budgets) error {
	ram, err := b.ram()
	if err != nil {
		return err
	}
	if b.VRAM != (amount{}) {
		err = backend.Each(s.Devices(), func(device string) error { return s.setVRAM(ctx, device, b) })
	}
	if ram > 0 {
		err = errors.Join(err, s.SetRAM(ctx, ram))
	}
	return err
}

// setVRAM takes a share of that very device.
func (s *store) setVRAM(ctx context.Context, device string, b budgets) error {
	view, err := s.On(device)
	if err != nil {
		return err
	}
	budget, err := b.vram(view.Device())
	if err != nil || budget == 0 {
		return err
	}
	return view.SetVRAM(ctx, budget)
}

//export goOpen
func goOpen(options *C.const_char, out *handle) C.tierstore_status {
	return enter(func() error {
		var o storeOptions
		if err := cmp.Or(required("store", out), decode("options", options, &o)); err != nil {
			return err
		}
		s, err := openStore(&o)
		if err == nil {
			*out = handles.add(s)
		}
		return err
	})
}

//export goConnect
func goConnect(socket, device *C.const_char, out *handle) C.tierstore_status {
	return enter(func() error {
		if err := required("store", out); err != nil {
			return err
		}
		path, err := home.Expand(C.GoString(socket)) // NULL is the default
		if err != nil {
			return err
		}
		s, err := tiered.ConnectTo(context.Background(), path, C.GoString(device))
		if err == nil {
			*out = handles.add(newStore(s))
		}
		return err
	})
}

//export goOn
func goOn(h handle, device *C.const_char, out *handle) C.tierstore_status {
	return with(h, func(s *store) error {
		if err := cmp.Or(required("device", device), required("view", out)); err != nil {
			return err
		}
		view, err := s.On(C.GoString(device))
		if err == nil {
			*out = handles.add(&store{Store: view, whole: s.whole, dropped: s.dropped})
		}
		return err
	})
}

//export goClose
func goClose(h handle) C.tierstore_status {
	return with(h, func(s *store) error { return finish(h, s.whole) })
}

//export goStoreInfo
func goStoreInfo(h handle, out **C.char) C.tierstore_status {
	return with(h, func(s *store) error {
		return reply(out, struct {
			Device   string   `json:"device"`
			Devices  []string `json:"devices"`
			Warnings []string `json:"warnings,omitempty"`
		}{s.Device().Info().Name, s.Devices(), settings.DeviceWarnings(s.Device())})
	})
}

//export goStats
func goStats(h handle, out **C.char) C.tierstore_status {
	return with(h, func(s *store) error { return reply(out, s.Stats()) })
}

//export goBudget
func goBudget(h handle, wait *C.tierstore_wait, out *C.int64_t) C.tierstore_status {
	return with(h, func(s *store) error {
		if err := required("bytes", out); err != nil {
			return err
		}
		return run(wait, func(ctx context.Context) error {
			budget, err := s.Budget(ctx)
			if err == nil {
				*out = C.int64_t(budget)
			}
			return err
		})
	})
}

//export goSetBudget
func goSetBudget(h handle, options *C.const_char, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(s *store) error {
		var b budgets
		if err := decode("options", options, &b); err != nil {
			return err
		}
		s.dropped.retry()
		return run(wait, func(ctx context.Context) error { return s.setBudgets(ctx, b) })
	})
}
