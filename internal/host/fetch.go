package host

import (
	"cmp"
	"context"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Order is what an engine knows of a block that it fetches.
type Order struct {
	Demand  bool
	Raw     bool // its packed form has failed
	Evicted bool // it has been on the device before
	Roomy   bool // all that is in use fits the device
}

// Fetch is one block's way up to one device. Run, Done and Landed follow in turn.
type Fetch struct {
	From           stats.Tier
	Uploaded, Read int64 // what it will move over the link, and from files
	// Spared is set by Run if another device had the bytes, so that no file was read after all.
	Spared bool

	block   *Block
	lane    *pipeline.Lane
	turn    *pipeline.Turn
	cargo   cargo
	ram     *ramcache.Entry  // nil if it goes through the staging ring and leaves no copy
	reading *read            // that fills ram
	upload  *pipeline.Upload // its place in line, if ram is full already
	landed  chan struct{}    // made if others may wait for it
}

// Fetch chooses the block's way up, and starts the read into RAM if that has one.
func (b *Block) Fetch(lane *pipeline.Lane, o Order) *Fetch {
	h, port := b.lock(), b.tenancy.port
	defer h.mu.Unlock()
	b.tenancy.fetched = true
	if o.Raw {
		b.source.forgetPacked()
	}
	f := &Fetch{From: stats.NVMe, block: b, lane: lane, turn: port.NewTurn(o.Demand), cargo: b.source.raw()}
	if !o.Raw {
		f.cargo = b.source.cargo()
	}
	if !h.caches || b.Len() == 0 || !f.throughRAM(o) {
		f.Read = f.cargo.stored
	}
	if b.uploading, b.wantedSoon = f.ram != nil, false; b.uploading && f.reading == nil {
		f.From, f.upload = stats.RAM, lane.Enqueue(f.turn, f.cargo.Source)
	}
	if f.cargo.encoding == codec.Raw && b.source.model.packs != nil && port.CannotUnpack() {
		port.Counters.FallbackDispatches.Inc()
	}
	if h.ram != nil {
		f.Uploaded = f.cargo.Len()
	}
	return f
}

// throughRAM finds or makes the entry to upload from, and reports whether there is one.
func (f *Fetch) throughRAM(o Order) bool {
	b, c := f.block, f.cargo
	h, e := b.host(), b.entry
	if !h.discardStale(e, c, o.Raw) && o.Raw {
		return false
	}
	if e.ram == nil && h.mayHold(c, pipeline.ChunkFor(h.budget.Budget())) && !h.recover(e) {
		var filling bool
		switch {
		case e.any(livesInRAM):
			filling = b.fill(c, h.ram.Take, f.turn)
		case b.home == prefetch.Unplanned && !o.Roomy, b.home != prefetch.Disk && o.Evicted:
			filling = b.fill(c, h.ram.Offer, f.turn)
		}
		if filling {
			f.Read = c.stored
		}
	}
	if e.ram == nil {
		return false
	}
	if f.ram, f.cargo, f.reading, b.cached = e.ram, e.form, e.reading, true; o.Demand {
		f.Promote()
	}
	return true
}

// Run returns once every byte has been read and its copy is queued. Even with an error, the fence ends what was queued.
func (f *Fetch) Run(ctx context.Context, to pipeline.Destination) (*vram.Fence, error) {
	if f.ram == nil {
		dst, err := f.lane.Vacate(ctx, f.turn, to)
		if err != nil || f.cargo.Len() == 0 {
			return nil, err
		}
		src, err := f.nearest(ctx)
		if err != nil {
			return nil, err
		}
		return f.lane.Move(ctx, f.turn, src, pipeline.Target{Len: src.Len(), Device: dst})
	}
	if f.reading != nil {
		if err := f.reading.wait(ctx); err != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
		f.upload = f.lane.Enqueue(f.turn, f.cargo.Source)
	}
	return f.upload.Run(ctx, f.ram, to)
}

// Promote makes the rest of the fetch a demand.
func (f *Fetch) Promote() {
	if f.turn.Promote(); f.reading != nil {
		f.reading.turn.Promote()
	}
}

// Abandon cancels the read that the fetch waits for, unless another engine wants it.
func (f *Fetch) Abandon() {
	b := f.block
	defer b.lock().mu.Unlock()
	if f.reading != nil && !b.entry.any(func(other *Block) bool { return other != b && (other.uploading || other.wantedSoon) }) {
		f.reading.cancel(ErrAbandoned)
	}
}

// Done says that Run has returned.
func (f *Fetch) Done() {
	h := f.block.lock()
	defer h.mu.Unlock()
	f.block.uploading = false
	h.tidy(f.block.entry)
}
