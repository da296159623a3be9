package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

type model struct {
	owned
	*tiered.Model
}

func (*model) kind() string  { return "model" }
func (m *model) free() error { return m.Unload(context.Background()) }

// addModel runs a call that makes a model, and gives that a handle.
func (s *store) addModel(wait *C.tierstore_wait, out *handle, load func(context.Context) (*tiered.Model, error)) error {
	if err := required("model", out); err != nil {
		return err
	}
	return run(wait, func(ctx context.Context) error {
		m, err := load(ctx)
		if err == nil {
			*out = handles.add(&model{owned{s}, m})
		}
		return err
	})
}

//export goInspect
func goInspect(path *C.const_char, wait *C.tierstore_wait, out **C.char) C.tierstore_status {
	return enter(func() error {
		if err := required("path", path); err != nil {
			return err
		}
		return run(wait, func(ctx context.Context) error {
			info, err := tiered.Inspect(ctx, C.GoString(path))
			if err != nil {
				return err
			}
			return reply(out, info)
		})
	})
}

//export goLoad
func goLoad(h handle, path, options *C.const_char, wait *C.tierstore_wait, out *handle) C.tierstore_status {
	return with(h, func(s *store) error {
		var o loadOptions
		if err := cmp.Or(required("path", path), decode("options", options, &o)); err != nil {
			return err
		}
		return s.addModel(wait, out, func(ctx context.Context) (*tiered.Model, error) {
			return s.LoadWith(ctx, C.GoString(path), o.tiered())
		})
	})
}

//export goUnload
func goUnload(h handle, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(m *model) error {
		m.store.dropped.retry()
		return run(wait, func(ctx context.Context) error {
			err := m.Unload(ctx)
			if err == nil {
				handles.remove(h)
			}
			return err
		})
	})
}

//export goModelInfo
func goModelInfo(h handle, out **C.char) C.tierstore_status {
	return with(h, func(m *model) error {
		return reply(out, struct {
			*tiered.Info
			LeastBudget int64 `json:"least_budget"`
		}{m.Info(), m.LeastBudget()})
	})
}

//export goPin
func goPin(h handle, groups *C.const_string, count C.size_t, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(m *model) error {
		names, err := groupNames(groups, count)
		if err != nil {
			return err
		}
		m.store.dropped.retry()
		return run(wait, func(ctx context.Context) error { return m.Pin(ctx, names...) })
	})
}

//export goUnpin
func goUnpin(h handle, groups *C.const_string, count C.size_t) C.tierstore_status {
	return with(h, func(m *model) error {
		names, err := groupNames(groups, count)
		if err != nil {
			return err
		}
		return m.Unpin(names...)
	})
}

var lowerTiers = map[string]stats.Tier{"ram": stats.RAM, "nvme": stats.NVMe}

// sleeper is a model, a schedule or an expert table.
type sleeper interface {
	resource
	Sleep(context.Context, stats.Tier) error
	Wake(context.Context) error
}

func withSleeper(h handle, body func(sleeper) error) C.tierstore_status {
	return enter(func() error {
		o, err := handles.get(h, "model")
		if err != nil {
			return err
		}
		s, ok := o.(sleeper)
		if !ok {
			return badArgument("handle %d is a %s, not a model", h, o.kind())
		}
		s.owner().dropped.retry()
		return body(s)
	})
}

//export goSleep
func goSleep(h handle, tier *C.const_char, wait *C.tierstore_wait) C.tierstore_status {
	return withSleeper(h, func(s sleeper) error {
		to, ok := lowerTiers[C.GoString(tier)]
		if !ok {
			return badArgument(`a %s sleeps in "ram" or "nvme", not in %q`, s.kind(), C.GoString(tier))
		}
		return run(wait, func(ctx context.Context) error { return s.Sleep(ctx, to) })
	})
}

//export goWake
func goWake(h handle, wait *C.tierstore_wait) C.tierstore_status {
	return withSleeper(h, func(s sleeper) error { return run(wait, s.Wake) })
}

//export goPack
func goPack(h handle, wait *C.tierstore_wait) C.tierstore_status {
	return with(h, func(m *model) error {
		return run(wait, func(ctx context.Context) error { return m.Pack(ctx, nil) })
	})
}

//export goSetPriority
func goSetPriority(h handle, priority C.int32_t) C.tierstore_status {
	return with(h, func(m *model) error { return m.SetPriority(int(priority)) })
}
