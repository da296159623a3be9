// Package vram is the device tier: memory under a budget, and the streams and
// fences that say when it may be reused.
//
// A [Device] is a CUDA GPU, a simulator, or the host's own memory. All three
// work as CUDA's virtual-memory calls do: addresses and physical memory are
// made apart and then mapped.
//
// A [Pool] backs each [Block] with physical memory and recycles it. A dense
// block keeps one address for life, whichever memory backs it; a floating one
// shares a slab with others of its size and gets its address when it is bound.
//
// A [Fence] marks a point on a [Stream]. The pool remembers the fences of the
// work that touched each piece of memory, and hands them to the next user to
// order its copy after. Nothing else protects queued work: unmapping and
// destroying memory do not wait for it.
//
// A pool can lend its slabs to another process, where a [Borrower] maps them
// read-only.
//
// Programs use package tiered. They need this one only to set up a simulator,
// or to make streams and buffers when they have no CUDA binding of their own.
package vram
