// Package origin is what the places that hold remote models have in common.
//
// An [Origin] lists a model and makes single attempts at ranges of its files.
// It is found by its URL's scheme, which its package registers. A [Retrier]
// adds the backoff, the watch for stalls and the counting. Package remote builds
// cached, readable files on both.
package origin
