// Package stats counts what a tiered store does.
//
// The tiers share one [Counters] and move its fields directly. Readers take a
// [Snapshot], a plain value that prints, marshals, logs and subtracts; run
// [StartLogger]; or register [Counters.Collector] with Prometheus.
//
// A [Counter] only rises, and saturates where it would wrap. A [Gauge] is a
// level. A [Ledger] is a level with a hard budget: it is what enforces the
// budget, not a report of it. [Busy] is the time for which a link or a disk had
// work, the denominator of a bandwidth. All are safe for concurrent use, and
// none may be copied once used.
//
// A snapshot reads its figures one by one while work goes on, so two of them
// may disagree by the operations in flight. At rest they are exact.
//
// docs/reference/metrics.md lists every figure.
package stats
