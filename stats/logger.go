package stats

import (
	"log/slog"
	"sync"
	"time"
)

// StartLogger writes a snapshot of c to log, at level Info, at each interval.
// The function it returns stops that and writes a last snapshot; further calls
// do nothing. With an interval of zero or less only the last one is written, and
// with a nil log none is.
func StartLogger(c *Counters, log *slog.Logger, every time.Duration) (stop func()) {
	log = orDiscard(log)
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		tick := time.Tick(every) // nil, and so never ready, unless every > 0
		for {
			select {
			case <-tick:
				log.Info("store stats", "stats", c.Snapshot())
			case <-done:
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(done)
		running.Wait()
		log.Info("final store stats", "stats", c.Snapshot())
	})
}

func orDiscard(log *slog.Logger) *slog.Logger {
	if log == nil {
		return slog.New(slog.DiscardHandler)
	}
	return log
}
