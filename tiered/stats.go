package tiered

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tierstore/tierstore/stats"
)

// Stats returns the store's figures. Those that depend on when a stream
// reached an acquire follow a little later; [Consumer.Sync] waits for them.
// A connected store returns its server's or, if that has gone or gives
// no answer in ten seconds, the last that it saw.
func (s *Store) Stats() stats.Snapshot {
	return s.placer.stats()
}

func (s local) stats() stats.Snapshot {
	return s.counters.Snapshot()
}

// ResetStats starts a new window for Stats. Prometheus counters run on.
func (s *Store) ResetStats() { s.placer.resetStats() }

func (s local) resetStats() { s.counters.Reset() }

// Collector returns the store's figures for a Prometheus registry. A connected
// store's has only its own copies: scrape the server for the rest.
func (s *Store) Collector() prometheus.Collector { return s.counters.Collector() }
