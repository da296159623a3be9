package host

import (
	"context"
	"errors"
	"slices"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
)

// ErrAbandoned ends work that nobody wanted at the time. Whoever wants it after all starts again.
var ErrAbandoned = errors.New("abandoned")

// entry is the one place in RAM of some bytes, for all the blocks that are those bytes.
// Without a reference, whether they stay is up to the cache.
// All of this file runs with Host.mu held, but for a read's own goroutine.
type entry struct {
	key     ramcache.Key
	blocks  []*Block
	form    cargo           // of what the key has, if anything; its Source is only for its shape
	ram     *ramcache.Entry // the reference
	reading *read           // it is being filled
	staging *Fetch          // it is being read for one device, and leaves no copy
	planned int64           // its room, as a plan last counted it
}

// read fills a RAM entry.
type read struct {
	turn   *pipeline.Turn
	cancel context.CancelCauseFunc
	done   chan struct{}
	err    error
}

func (r *read) wait(ctx context.Context) error {
	if err := await.Closed(ctx, r.done); err != nil {
		return err
	}
	return r.err
}

func (e *entry) any(has func(*Block) bool) bool { return slices.ContainsFunc(e.blocks, has) }

func isUploading(b *Block) bool { return b.uploading }
func livesInRAM(b *Block) bool  { return b.home == prefetch.RAM }

// discardStale lets go of a form that has since been packed further, or of a packed one that has failed.
// It reports false if the entry has to stay as it is for now.
func (h *Host) discardStale(e *entry, c cargo, failed bool) bool {
	if e.form.encoding == nil || e.form.encoding == c.encoding && (c.partial || !e.form.partial) || c.encoding == codec.Raw && !failed {
		return true
	}
	if e.ram != nil {
		if e.reading != nil || e.any(isUploading) {
			return false
		}
		h.letGo(e)
	}
	h.ram.Drop(e.key)
	e.form = cargo{}
	return true
}

// recover takes a reference to what the cache has kept.
func (h *Host) recover(e *entry) bool { return h.hold(e, e.form, h.ram.Get(e.key)) }

func (h *Host) hold(e *entry, c cargo, ram *ramcache.Entry) bool {
	if ram != nil {
		e.ram, e.form = ram, c
		h.shares.held += ramcache.Cost(c.room)
	}
	return ram != nil
}

// fill starts reading b into a new entry, and reports whether it got one.
func (b *Block) fill(c cargo, newEntry func(ramcache.Key, int64) *ramcache.Entry, turn *pipeline.Turn) bool {
	b.tenancy.fetched = true
	h, m, e := b.host(), b.source.model, b.entry
	ram := newEntry(e.key, c.room)
	if !h.hold(e, c, ram) {
		return false
	}
	ctx, cancel := context.WithCancelCause(m.ctx)
	r := &read{turn: turn, cancel: cancel, done: make(chan struct{})}
	e.reading = r
	m.work.Go(func() {
		defer cancel(nil)
		r.err = b.tenancy.port.Fill(ctx, turn, c.Source, ram)
		h.mu.Lock()
		defer h.mu.Unlock()
		if e.reading = nil; r.err == nil {
			ram.Publish()
			h.tidy(e)
		} else if h.letGo(e); m.ctx.Err() != nil {
			r.err = ErrAbandoned // another model that waits for it has files of its own
		} else if LostPacking(r.err) {
			b.source.forgetPacked()
		}
		close(r.done)
	})
	return true
}

// tidy leaves an entry to the cache once nothing needs it.
func (h *Host) tidy(e *entry) {
	if e.ram == nil || e.reading != nil || e.any(func(b *Block) bool { return b.uploading || b.wantedSoon || livesInRAM(b) }) {
		return
	}
	if !e.any(func(b *Block) bool { return b.home == prefetch.Disk }) {
		e.ram.Keep()
	}
	h.letGo(e)
}

func (h *Host) letGo(e *entry) {
	e.ram.Release()
	h.shares.held -= ramcache.Cost(e.form.room)
	e.ram = nil
	for _, b := range e.blocks {
		b.wantedSoon = false
	}
}
