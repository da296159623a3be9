package tiered

import (
	"io"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tierstore/tierstore/stats"
)

// Stats returns the store's figures. Those that depend on when a stream
// reached an acquire follow a little later; [Consumer.Sync] waits for them.
// A connected store returns its server's or, if that has gone or gives
// no answer in ten seconds, the last that it saw.
// Those of several devices are sums, in which the RAM tier and the disk count once.
func (s *Store) Stats() stats.Snapshot { return s.on.Stats() }

// ResetStats starts a new window for Stats. Prometheus counters run on.
func (s *Store) ResetStats() { s.on.ResetStats() }

// Collector returns the figures of all the store's devices for a Prometheus registry, each under its
// own label. A connected store's has only its own copies: scrape the server for the rest.
func (s *Store) Collector() prometheus.Collector { return s.host.Ports[0].Counters.Collector() }

// Record starts writing a trace of the store's use to w, for `tierctl simulate`.
// It goes on until stop is called or the store closes; either reports whether the
// trace is whole. A slow or failing w ends the trace, and never holds up the store.
// A store records one trace at a time.
// It covers the first device.
func (s *Store) Record(w io.Writer) (stop func() error, err error) { return s.on[0].Record(w) }
