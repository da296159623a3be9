// Package monitor serves a store's figures and health over HTTP:
//
//	/metrics   for Prometheus
//	/snapshot  the same figures as JSON
//	/healthz   fails once the device is lost
//	/readyz    also fails while the store is loading or draining
//
// Nothing here changes the store or takes its lock. There is no
// authentication, so every cost that a client can cause has a bound.
package monitor
