package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/tierstore/tierstore/internal/home"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/trace"
	"github.com/tierstore/tierstore/tiered"
)

type store struct {
	*tiered.Store
	closeTrace func() error
	dropped    leftovers
}

func newStore(s *tiered.Store) *store {
	return &store{Store: s, closeTrace: func() error { return nil }}
}

func (*store) kind() string    { return "store" }
func (s *store) owner() *store { return s }

func (s *store) free() error {
	err := s.Close()
	if premature(err) {
		return err
	}
	handles.removeAllOf(s)
	return errors.Join(err, s.closeTrace())
}

func openStore(o *storeOptions) (*store, error) {
	opts, err := o.tiered()
	if err != nil {
		return nil, err
	}
	s := newStore(nil)
	if o.Trace != "" {
		file, err := trace.Create(o.Trace)
		if errors.Is(err, trace.ErrForeign) {
			return nil, badArgument("%w", err)
		} else if err != nil {
			return nil, err
		}
		opts.Trace, s.closeTrace = file, sync.OnceValue(file.Close)
	}
	if s.Store, err = tiered.Open(opts); err != nil {
		return nil, errors.Join(err, s.closeTrace())
	}
	if o.VRAM.Percent > 0 && !s.Device().Info().Host {
		if err := s.setBudgets(context.Background(), budgets{VRAM: o.VRAM}); err != nil {
			return nil, errors.Join(err, s.free())
		}
	}
	return s, nil
}

func (s *store) setBudgets(ctx context.Context, b budgets) error {
	vram, vramErr := b.vram(s.Device())
	ram, ramErr := b.ram()
	if err := cmp.Or(vramErr, ramErr); err != nil {
		return err
	}
	if vram > 0 {
		vramErr = s.SetVRAM(ctx, vram)
	}
	if ram > 0 {
		ramErr = s.SetRAM(ctx, ram)
	}
	return errors.Join(vramErr, ramErr)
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
func goConnect(socket *C.const_char, out *handle) C.tierstore_status {
	return enter(func() error {
		if err := required("store", out); err != nil {
			return err
		}
		path, err := home.Expand(C.GoString(socket)) // NULL is the default
		if err != nil {
			return err
		}
		s, err := tiered.Connect(context.Background(), path)
		if err == nil {
			*out = handles.add(newStore(s))
		}
		return err
	})
}

//export goClose
func goClose(h handle) C.tierstore_status { return end[*store](h) }

//export goStoreInfo
func goStoreInfo(h handle, out **C.char) C.tierstore_status {
	return with(h, func(s *store) error {
		return reply(out, struct {
			Device   string   `json:"device"`
			Warnings []string `json:"warnings,omitempty"`
		}{s.Device().Info().Name, settings.DeviceWarnings(s.Device())})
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
