package client

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/stats"
)

// hitsEvery is how often acquires that needed no call are reported.
const hitsEvery = 250 * time.Millisecond

func (c *Client) reportHits() {
	c.mu.Lock()
	hits := c.hits
	if c.stopHits == nil {
		c.mu.Unlock()
		return
	}
	c.stopHits()
	c.hits, c.stopHits = map[uint64]int64{}, nil
	c.mu.Unlock()
	c.notify(wire.Hits, hits)
}

// Stats implements [backend.Backend].
func (c *Client) Stats() stats.Snapshot { return c.fetchStats(false) }

// ResetStats implements [backend.Backend].
func (c *Client) ResetStats() {
	c.fetchStats(true)
	c.Counters.Reset()
}

// fetchStats returns the server's figures or, if it has gone or is silent, the last that it gave.
func (c *Client) fetchStats(reset bool) stats.Snapshot {
	c.reportHits()
	var now stats.Snapshot
	err := c.ask(context.Background(), wire.Stats, wire.StatsParams{Reset: reset}, &now)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		c.lastStats = now
	}
	return c.lastStats
}

// Status implements [backend.Backend].
func (c *Client) Status() (status backend.Status) {
	c.reportHits()
	if c.ask(context.Background(), wire.Status, nil, &status) == nil {
		return status
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return backend.Status{Device: c.Lender.Label(), Stats: c.lastStats}
}

// Record has the server write to a file, since it must not wait for w, and copies that at the end.
func (c *Client) Record(w io.Writer) (stop func() error, err error) {
	file, err := os.CreateTemp("", "tierstore-trace-")
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.Remove(file.Name()), c.ask(context.Background(), wire.StartTrace, nil, nil, file)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	stop = sync.OnceValue(func() error {
		err := c.ask(context.Background(), wire.StopTrace, nil, nil)
		_, copyErr := io.Copy(w, io.NewSectionReader(file, 0, 1<<62))
		return errors.Join(err, copyErr, file.Close())
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopTrace = stop
	return stop, nil
}
