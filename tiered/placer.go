package tiered

import (
	"context"
	"io"

	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// placer decides where a store's weights live. An opened store does that itself,
// as [local]; a connected one has its server do it, through a [link]. All else is
// the same for both: headers, layouts, addresses, copying and publishing.
//
// The exported methods check their arguments and then call it, with no lock held.
type placer interface {
	leaser
	mover
	reporter

	// gone returns an error once it can serve no more. It may be called with Store.mu held.
	gone() error
	// close is for a store whose models are all unloaded.
	close() error
}

// leaser serves consumers.
type leaser interface {
	acquire(context.Context, *Lease) error
	tryAcquire(*Lease) bool
	// release ends a lease after the work before end, which may be nil.
	release(l *Lease, end *vram.Fence)
	hint(context.Context, *Consumer, *Model, []*prefetch.Group) error
	// sync waits for the consumer's stream, and until what that has passed is accounted for.
	sync(context.Context, *Consumer) error
	endConsumer(*Consumer)
}

// mover changes where models are, and how much room they have.
type mover interface {
	attach(context.Context, *Model, LoadOptions) error
	// detach is for a model that has no lease out.
	detach(context.Context, *Model) error
	pin(ctx context.Context, m *Model, groups []string) error
	unpin(m *Model, groups []string) error
	sleep(ctx context.Context, m *Model, to stats.Tier) error
	wake(context.Context, *Model) error
	setPriority(m *Model, priority int) error
	pack(ctx context.Context, m *Model, progress func(bytes int64)) error
	setVRAM(ctx context.Context, budget int64) error
	setRAM(ctx context.Context, budget int64) error
}

// reporter says what has been decided.
type reporter interface {
	stats() stats.Snapshot
	resetStats()
	status() Status
	budget(context.Context) (int64, error)
	record(io.Writer) (stop func() error, err error)
	// scratch returns what decoding takes of the top tier's budget.
	scratch() int64
}

// local is a store as its own placer. Its methods stand beside the exported ones that they serve.
type local struct{ *Store }

// With no server, there is nobody to tell or to lose.

func (local) attach(context.Context, *Model, LoadOptions) error { return nil }
func (local) detach(context.Context, *Model) error              { return nil }
func (local) endConsumer(*Consumer)                             {}
func (local) gone() error                                       { return nil }
func (local) close() error                                      { return nil }
