// Package bench measures the store beside the limits of the machine it runs on.
//
// Each benchmark alternates between its limit and the store, so that both see
// the same weather, and reports the median of the rounds' ratios.
// `tierctl bench` is its command line.
package bench
