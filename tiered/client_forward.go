package tiered

import (
	"context"
	"errors"
	"strconv"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/stats"
)

func (l *link) attach(ctx context.Context, m *Model, opts LoadOptions) error {
	var attached wire.Attached
	err := l.call(ctx, wire.Attach, wire.AttachParams[Group]{
		LoadParams: wire.LoadParams{Path: m.source.path, Name: opts.Name, Priority: opts.Priority},
		Digest:     m.identity(), Alone: opts.Alone, With: m.source.keys, Groups: opts.Groups,
	}, &attached)
	m.attachedAs, m.source.Name = attached, attached.Name
	return err
}

func (l *link) detach(ctx context.Context, m *Model) (err error) {
	if err := l.giveUp(ctx, func(g *grant) bool { return g.model == m }); err != nil {
		return err
	}
	l.reportHits()
	l.notify(wire.Detach, m.attachedAs.Model)
	l.mapping.Lock()
	defer l.mapping.Unlock()
	for i := range m.blocks {
		err = errors.Join(err, l.borrower.Unbind(m.blocks[i].memory))
	}
	return err
}

// forward has the server do what changes where a model's weights are. It first
// reports the releases under way, which the caller takes for done.
func (l *link) forward(ctx context.Context, m *Model, method string, params any) error {
	if err := l.check(m); err != nil {
		return err
	}
	return l.settled(ctx, method, params)
}

// tell is forward for a change that moves nothing, and so waits for nothing.
func (l *link) tell(m *Model, method string, params any) error {
	if err := l.check(m); err != nil {
		return err
	}
	return l.ask(context.Background(), method, params, nil)
}

func (l *link) check(m *Model) error {
	l.store.mu.Lock()
	defer l.store.mu.Unlock()
	return m.usable()
}

func (l *link) settled(ctx context.Context, method string, params any) error {
	if err := l.awaitReleases(ctx, nil, 0); err != nil {
		return err
	}
	return l.call(ctx, method, params, nil)
}

func (l *link) pin(ctx context.Context, m *Model, groups []string) error {
	return l.forward(ctx, m, wire.Pin, m.target(groups))
}

func (l *link) unpin(m *Model, groups []string) error {
	return l.tell(m, wire.Unpin, m.target(groups))
}

func (l *link) sleep(ctx context.Context, m *Model, to stats.Tier) error {
	return l.forward(ctx, m, wire.Sleep, wire.SleepParams{Attached: m.attachedAs.Model, To: to})
}

func (l *link) wake(ctx context.Context, m *Model) error {
	return l.forward(ctx, m, wire.Wake, m.target(nil))
}

func (l *link) setPriority(m *Model, priority int) error {
	return l.tell(m, wire.Priority, wire.PriorityParams{Model: m.attachedAs.Model, Priority: priority})
}

func (l *link) pack(ctx context.Context, m *Model, _ func(int64)) error {
	return l.forward(ctx, m, wire.Pack, m.attachedAs.Model)
}

func (l *link) setVRAM(ctx context.Context, budget int64) error {
	return l.settled(ctx, wire.Budget, wire.BudgetParams{VRAM: strconv.FormatInt(budget, 10)})
}

func (l *link) setRAM(ctx context.Context, budget int64) error {
	return l.settled(ctx, wire.Budget, wire.BudgetParams{RAM: strconv.FormatInt(budget, 10)})
}

func (m *Model) target(groups []string) wire.Target {
	return wire.Target{Attached: m.attachedAs.Model, Groups: groups}
}
