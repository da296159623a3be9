package tiered

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/stats"
)

func (l *link) scratch() int64 { return l.lender.Scratch }

func (l *link) stats() stats.Snapshot { return l.fetchStats(false) }

func (l *link) resetStats() {
	l.fetchStats(true)
	l.store.counters.Reset()
}

// fetchStats returns the server's figures or, if it has gone or is silent, the last that it gave.
func (l *link) fetchStats(reset bool) stats.Snapshot {
	l.reportHits()
	var now stats.Snapshot
	err := l.ask(context.Background(), wire.Stats, wire.StatsParams{Reset: reset}, &now)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		l.lastStats = now
	}
	return l.lastStats
}

func (l *link) status() (status Status) {
	l.reportHits()
	if l.ask(context.Background(), wire.Status, nil, &status) == nil {
		return status
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return Status{Device: l.lender.Device, Stats: l.lastStats}
}

func (l *link) budget(ctx context.Context) (int64, error) {
	var now wire.Budgets
	err := l.ask(ctx, wire.Budget, nil, &now)
	if l.store.ram == nil {
		return now.RAMBudget, err
	}
	return now.VRAMBudget, err
}

// record has the server write to a file, since it must not wait for w, and copies that at the end.
func (l *link) record(w io.Writer) (stop func() error, err error) {
	file, err := os.CreateTemp("", "tierstore-trace-")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Remove(file.Name()), l.ask(context.Background(), wire.StartTrace, nil, nil, file)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	stop = sync.OnceValue(func() error {
		err := l.ask(context.Background(), wire.StopTrace, nil, nil)
		_, copyErr := io.Copy(w, io.NewSectionReader(file, 0, 1<<62))
		return errors.Join(err, copyErr, file.Close())
	})
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopTrace = stop
	return stop, nil
}
