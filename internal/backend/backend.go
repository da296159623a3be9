// Package backend is the seam between a store's front, which names and checks, and whatever
// decides where weights live on one device: an engine in this process, or a server through its client.
//
// Groups are indices into a model's manifest. Start, Retire and Err may be called under
// the roster's lock, and Retire also under those of the devices before it.
package backend

import (
	"context"
	"io"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Backend serves one device.
type Backend interface {
	// Name tells the device from the store's others: "cuda:0", and "cuda:0#2" if that is listed again.
	Name() string
	Device() vram.Device
	// Place gives a model its addresses. It suggests a name, which the front may have to change.
	Place(context.Context, *catalog.Manifest, Request) (_ Placement, name string, _ error)
	NewConsumer(vram.StreamID) Consumer

	Budget(context.Context) (int64, error)
	SetVRAM(context.Context, int64) error
	SetRAM(context.Context, int64) error
	// Scratch returns what decoding takes of the budget.
	Scratch() int64

	Stats() stats.Snapshot
	ResetStats()
	Status() Status
	Record(io.Writer) (stop func() error, err error)

	// Err returns the cause once it can serve no more.
	Err() error
	// Recall gets back the leases that others keep but do not use, before a call that leases would fail.
	Recall(context.Context)
	// Shut refuses further calls, and waits for those under way.
	Shut()
	// Leases describes those that are out.
	Leases() []string
	// Close frees a backend that is shut and has no lease out.
	Close() error
}

// Request is what a caller says of a model that it loads.
type Request struct {
	Name     string
	Priority int
}

// Placement is one model on one device. Where it takes groups, none means all.
type Placement interface {
	// Start puts the model to use under its final name. It is quick.
	Start(name string, priority int)
	// Footprint returns what the largest group takes.
	Footprint() int64

	// Pin returns what undoes just this call.
	Pin(ctx context.Context, groups []int) (undo func(), err error)
	Unpin(groups []int) error
	Sleep(ctx context.Context, to stats.Tier) error
	Wake(ctx context.Context, groups []int) error
	SetPriority(priority int) error
	Pack(ctx context.Context, progress func(bytes int64)) error

	// Retire takes the model out of use, unless it is leased or others fails.
	// No lease begins in between, so several devices retire it all or none.
	Retire(others func() error) error
	// Free frees a model that was retired or never started. It can be tried again after an error.
	Free(context.Context) error
}

// Consumer is one stream of work. It takes only its own backend's placements.
type Consumer interface {
	// Acquire keeps groups until the lease is released.
	Acquire(ctx context.Context, p Placement, groups []int) (Lease, error)
	// TryAcquire returns nil if Acquire would wait, fetch or fail.
	TryAcquire(p Placement, groups []int) Lease
	Hint(ctx context.Context, p Placement, groups []int) error
	// Sync waits for the stream, and until what that has passed is accounted for.
	Sync(context.Context) error
	// Stream lends the stream. Close waits for done.
	Stream() (_ *vram.Stream, done func(), _ error)
	Close() error
}

// Lease holds groups in place.
type Lease interface {
	// Base returns the address from which a group's items are offset.
	Base(group int) vram.Ptr
	Moved() (uploaded, read int64)
	// Release must not be called again once it has succeeded.
	Release() error
}
