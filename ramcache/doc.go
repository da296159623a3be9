// Package ramcache is the RAM tier: ristretto over pinned memory outside the Go
// heap, under a hard budget.
//
// Memory is lent as an [Entry], which counts references. There are three ways
// to a new one:
//
//   - [Cache.Offer] asks ristretto whether the key deserves room. If so, the
//     entry outlives its references until it is evicted.
//   - [Cache.Take] does not ask. The entry lives as long as it is referenced,
//     unless [Entry.Keep] hands it to ristretto.
//   - [Cache.Scratch] waits for a staging buffer, which has no key.
//
// The holder fills [Entry.Bytes], calls [Entry.Publish] so that [Cache.Get]
// finds it, and ends with [Entry.Release]. A referenced entry is never freed
// or reused. After the release its bytes must not be touched, by the host or
// by a copy still queued on a device.
//
// A freed buffer stays pinned and charged as a spare, for the next entry of its
// size, so steady streaming makes no system or driver call. When another size
// needs its room it is unmapped before that room is touched: resident memory
// stays within the budget, not only the ledger.
//
// Bytes, Scratch, SetBudget, Trim and Close may block. Everything else is
// bookkeeping, and may be called under the caller's own lock.
package ramcache
