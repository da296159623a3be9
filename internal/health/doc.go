// Package health keeps the state of each device: healthy, degraded or lost.
//
// Whoever calls a device tells its [Monitor] of each failure, and how grave it
// is. Calls that succeed never come here. A [Registry] gives all users of one
// GPU the same monitor, so what one of them finds out, all know.
package health
