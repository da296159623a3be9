// Package tiered keeps a model's weights in VRAM, in pinned RAM and on disk,
// and lends them out as device pointers.
//
// A [Store] owns two budgets. [Store.Load] reads a checkpoint's headers and
// gives a [Model], whose tensors form groups: a layer, an expert, the
// embeddings. A [Consumer] stands for one stream of work. It acquires groups
// and gets a [Lease]; the store learns its order and fetches ahead of it.
//
//	store, err := tiered.Open(tiered.Options{VRAM: 20 << 30, RAM: 48 << 30})
//	model, err := store.Load(ctx, "/models/llama")
//	c := store.Consumer(stream)
//	lease, err := c.Acquire(ctx, model, "layers.7")
//	w, err := lease.Tensor("model.layers.7.mlp.up_proj.weight")
//	launch(stream, w.Ptr)
//	lease.Release() // reused only once stream has passed this point
//
// [Connect] gives a Store whose weights belong to another process.
// [Consumer.Copy] fills an engine's own memory instead of lending, and
// [Consumer.Publish] stores weights that an engine has made.
//
// # Hazards
//
// A lease's pointers are valid for work that is queued on its consumer's
// stream between Acquire and Release, and for nothing else. Copies may still be
// in flight when Acquire returns, so another stream, or the host, must first
// wait for the consumer's.
//
// Leased memory is read-only by contract. A write is seen by other consumers
// and lost at the next eviction.
//
// A CUDA graph bypasses Acquire. Use a [Schedule], whose steps can be captured.
// Its addresses are valid only in their turn, as a lease's are only until Release.
package tiered
