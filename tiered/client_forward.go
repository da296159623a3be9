package tiered

import (
	"context"
	"errors"
	"io"
	"os"
	"strconv"
	"sync"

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

// detach is for a model that has no lease out.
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
func (m *Model) forward(ctx context.Context, method string, params any) error {
	s := m.store
	s.mu.Lock()
	err := m.usable()
	s.mu.Unlock()
	if err != nil {
		return err
	}
	return s.link.settled(ctx, method, params)
}

func (l *link) settled(ctx context.Context, method string, params any) error {
	if err := l.awaitReleases(ctx, nil, 0); err != nil {
		return err
	}
	return l.call(ctx, method, params, nil)
}

func (m *Model) target(groups []string) wire.Target {
	return wire.Target{Attached: m.attachedAs.Model, Groups: groups}
}

func (l *link) setBudget(ctx context.Context, tier stats.Tier, budget int64) error {
	text := strconv.FormatInt(budget, 10)
	if tier == stats.VRAM {
		return l.settled(ctx, wire.Budget, wire.BudgetParams{VRAM: text})
	}
	return l.settled(ctx, wire.Budget, wire.BudgetParams{RAM: text})
}

// stats returns the server's figures or, if it has gone, the last that it gave.
func (l *link) stats(reset bool) stats.Snapshot {
	l.reportHits()
	var now stats.Snapshot
	err := l.call(context.Background(), wire.Stats, wire.StatsParams{Reset: reset}, &now)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		l.lastStats = now
	}
	return l.lastStats
}

func (l *link) status() (status Status) {
	l.reportHits()
	if l.call(context.Background(), wire.Status, nil, &status) != nil {
		return Status{Device: l.lender.Device, Stats: l.stats(false)}
	}
	return status
}

// record has the server write to a file, since it must not wait for w, and copies that at the end.
func (l *link) record(w io.Writer) (stop func() error, err error) {
	file, err := os.CreateTemp("", "tierstore-trace-")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Remove(file.Name()), l.call(context.Background(), wire.StartTrace, nil, nil, file)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	stop = sync.OnceValue(func() error {
		err := l.call(context.Background(), wire.StopTrace, nil, nil)
		_, copyErr := io.Copy(w, io.NewSectionReader(file, 0, 1<<62))
		return errors.Join(err, copyErr, file.Close())
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopTrace = stop
	return stop, nil
}
