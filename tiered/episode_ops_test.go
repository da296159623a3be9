package tiered_test

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// operation is a step of TestModel. It returns nil for every documented outcome.
type operation struct {
	name   string
	weight int
	do     func(*actor, context.Context, *loaded) error
}

var operations = []operation{
	{"acquire", 120, (*actor).acquire},
	{"try to acquire", 16, (*actor).tryAcquire},
	{"hint", 16, (*actor).hint},
	{"pin", 3, (*actor).pin},
	{"unpin", 6, (*actor).unpin},
	{"sleep", 4, (*actor).sleep},
	{"wake", 3, (*actor).wake},
	{"set a priority", 3, (*actor).prioritize},
	{"set a budget", 6, (*actor).setBudget},
	{"pack", 2, (*actor).packModel},
	{"schedule", 8, (*actor).schedule},
	{"make an expert table", 8, (*actor).table},
	{"unload", 3, (*actor).unload},
	{"close the consumer", 3, (*actor).closeConsumer},
}

var errNotRefused = errors.New("it succeeded with a lease out")

func (a *actor) choose() operation {
	for {
		if op := operations[a.IntN(len(operations))]; a.IntN(operations[0].weight) < op.weight {
			return op
		}
	}
}

func (a *actor) load(ctx context.Context) error {
	f := a.shelf[a.current]
	model, err := a.front.loader.Load(ctx, f.path)
	if err != nil {
		return a.allow(ctx, nil, err)
	}
	m := &loaded{Model: model, fixture: f, groups: model.Info().Groups}
	if a.front.models[a.current].CompareAndSwap(nil, m) {
		return nil
	}
	// Another consumer was first. Nobody else knows this model, so nobody else would finish a failed Unload.
	for err = m.Unload(ctx); err != nil && !a.closing.Load(); err = m.Unload(context.WithoutCancel(ctx)) {
		if err := a.allow(ctx, nil, err); err != nil {
			return err
		}
	}
	return a.allow(ctx, nil, err)
}

func (a *actor) acquire(ctx context.Context, m *loaded) error {
	l, err := a.consumer.Acquire(ctx, m.Model, a.pick(m)...)
	if err == nil {
		return a.use(ctx, holding{l, m})
	}
	kinds := []error{tiered.ErrTooLarge}
	if len(a.held) > 0 {
		kinds = append(kinds, tiered.ErrBusy)
	}
	return errors.Join(a.allow(ctx, m, err, kinds...), a.release(0))
}

func (a *actor) tryAcquire(ctx context.Context, m *loaded) error {
	if l := a.consumer.TryAcquire(m.Model, a.pick(m)...); l != nil {
		return a.use(ctx, holding{l, m})
	}
	return nil
}

func (a *actor) hint(ctx context.Context, m *loaded) error {
	place := a.place
	names := append(a.pick(m), a.pick(m)...)
	a.place = place
	return a.allow(ctx, m, a.consumer.Prefetch(ctx, m.Model, names[:a.IntN(len(names)+1)]...))
}

func (a *actor) pin(ctx context.Context, m *loaded) error {
	return errors.Join(a.release(0), a.allow(ctx, m, m.Pin(ctx, a.pick(m)...), tiered.ErrTooLarge))
}

func (a *actor) unpin(ctx context.Context, m *loaded) error { return a.allow(ctx, m, m.Unpin()) }

func (a *actor) sleep(ctx context.Context, m *loaded) error {
	to := []stats.Tier{stats.RAM, stats.NVMe}[a.IntN(2)]
	err := m.Sleep(ctx, to)
	if err == nil && a.holds(m) && (to == stats.NVMe || a.device != "none") {
		return errNotRefused
	}
	return a.allow(ctx, m, err, tiered.ErrLeased)
}

// wake can be refused if a budget shrinks or a pin comes after it has chosen its groups.
func (a *actor) wake(ctx context.Context, m *loaded) error {
	return errors.Join(a.release(0), a.allow(ctx, m, m.Wake(ctx), tiered.ErrTooLarge))
}

func (a *actor) prioritize(ctx context.Context, m *loaded) error {
	return a.allow(ctx, m, m.SetPriority(a.IntN(3)-1))
}

func (a *actor) setBudget(ctx context.Context, _ *loaded) error {
	switch {
	case a.steady:
		return nil
	case a.IntN(2) == 0:
		return a.allow(ctx, nil, a.front.SetVRAM(ctx, a.topBudget(a.Rand)), tiered.ErrLeased, tiered.ErrTooLarge)
	default:
		return a.allow(ctx, nil, a.front.SetRAM(ctx, a.ramBudget(a.Rand)), tiered.ErrLeased, tiered.ErrTooLarge)
	}
}

func (a *actor) packModel(ctx context.Context, m *loaded) error {
	if !a.pack {
		return nil
	}
	return a.allow(ctx, m, m.Pack(ctx, nil))
}

func (a *actor) unload(ctx context.Context, m *loaded) error {
	m.unloading.Add(1)
	err := m.Unload(ctx)
	switch {
	case errors.Is(err, tiered.ErrLeased):
		m.unloading.Add(-1)
		return nil
	case err == nil && m.leases.Load() > 0:
		return errNotRefused
	case err == nil:
		a.front.models[a.current].CompareAndSwap(m, nil)
	}
	return a.allow(ctx, m, err)
}

func (a *actor) closeConsumer(ctx context.Context, _ *loaded) error {
	err := a.consumer.Close()
	switch {
	case len(a.held) == 0:
		a.consumer = a.front.Consumer(a.stream)
		return a.allow(ctx, nil, err)
	case err == nil:
		return errNotRefused
	}
	return a.allow(ctx, nil, err, tiered.ErrLeased)
}

// closeStore closes the actor's own store or its server. A store closes only once, so faults end first.
func (a *actor) closeStore(ctx context.Context, _ *loaded) error {
	a.faulting.Store(false)
	a.closing.Store(true)
	store := []*tiered.Store{a.front.Store, a.server}[a.IntN(2)]
	err := store.Close()
	if err == nil && a.front.leases.Load() > 0 {
		return errNotRefused
	}
	return a.allow(ctx, nil, err, tiered.ErrLeased)
}
