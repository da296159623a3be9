package tiered

import (
	"context"

	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/ramcache"
)

// inRAM is a block's reference to its entry in the RAM tier, and the reasons to
// keep it. Without a reference, whether the entry stays is up to the cache.
// All of this file runs with Store.mu held, but for a read's own goroutine.
type inRAM struct {
	entry      *ramcache.Entry
	held       cargo // the form that is in it
	reading    *read // the entry is being filled
	uploading  bool
	wantedSoon bool // it was read ahead
}

// read fills a RAM entry from the files.
type read struct {
	turn   *pipeline.Turn
	cancel context.CancelCauseFunc
	done   chan struct{}
	err    error
}

func (r *read) wait(ctx context.Context) error {
	if err := awaitClosed(ctx, r.done); err != nil {
		return err
	}
	return r.err
}

// cachesInRAM is false where the device's memory is RAM already.
func (s *Store) cachesInRAM() bool { return !s.dev.Info().Integrated }

func (b *block) keyOf(c cargo) ramcache.Key {
	if c.packed {
		return b.key + 1
	}
	return b.key
}

func (s *Store) uncache(b *block) {
	s.ram.Drop(b.key)
	s.ram.Drop(b.key + 1)
}

// throughRAM returns the entry to upload b from, which may still be being read,
// or nil if b is to go through the staging ring and leave no copy.
func (s *Store) throughRAM(b *block, c cargo, turn *pipeline.Turn) *ramcache.Entry {
	if b.entry != nil && b.reading == nil && c.packed && !b.held.packed { // it has been packed since
		s.letGo(b)
	}
	if b.entry == nil && s.cachesInRAM() && s.mayHold(c, pipeline.ChunkFor(s.counters.RAM.Budget())) {
		switch home := b.policy.Home(); {
		case s.hold(b, c, s.ram.Get(b.keyOf(c))):
		case home == prefetch.RAM:
			s.fill(b, c, s.ram.Take, turn)
		case home == prefetch.Unplanned && !s.policy.Roomy(), home != prefetch.Disk && b.evicted:
			s.fill(b, c, s.ram.Offer, turn)
		}
	}
	b.uploading, b.wantedSoon = b.entry != nil, false
	return b.entry
}

// readAhead gets b into RAM for a load that will come.
func (s *Store) readAhead(b *block) bool {
	if c := b.cargo(); b.entry == nil && s.mayHold(c, s.shares.ring) && !s.hold(b, c, s.ram.Get(b.keyOf(c))) {
		s.fill(b, c, s.ram.Take, s.pipe.NewTurn(false))
	}
	b.wantedSoon = b.entry != nil
	return b.wantedSoon
}

// mayHold keeps references from filling the budget: staging would wait for them for ever.
func (s *Store) mayHold(c cargo, staging int64) bool {
	return s.shares.held+ramcache.Cost(c.room)+staging <= s.counters.RAM.Budget()
}

func (s *Store) hold(b *block, c cargo, entry *ramcache.Entry) bool {
	if entry != nil {
		b.entry, b.held = entry, c
		s.shares.held += ramcache.Cost(c.room)
	}
	return entry != nil
}

// fill starts reading b into a new entry, if it gets one.
func (s *Store) fill(b *block, c cargo, newEntry func(ramcache.Key, int64) *ramcache.Entry, turn *pipeline.Turn) {
	if c.packed {
		s.ram.Drop(b.key)
	}
	entry := newEntry(b.keyOf(c), c.room)
	if !s.hold(b, c, entry) {
		return
	}
	ctx, cancel := context.WithCancelCause(b.model.ctx)
	r := &read{turn: turn, cancel: cancel, done: make(chan struct{})}
	b.reading, b.read = r, c.stored
	b.model.work.Go(func() {
		defer cancel(nil)
		r.err = s.pipe.Fill(ctx, turn, c.Source, entry)
		s.mu.Lock()
		defer s.mu.Unlock()
		b.reading = nil
		if r.err == nil {
			entry.Publish()
			s.tidyRAM(b)
		} else if s.letGo(b); lostPacking(r.err) {
			b.forgetPacked()
		}
		close(r.done)
	})
}

// tidyRAM leaves b's entry to the cache once nothing needs it.
func (s *Store) tidyRAM(b *block) {
	home := b.policy.Home()
	if b.entry == nil || b.reading != nil || b.uploading || b.wantedSoon || home == prefetch.RAM {
		return
	}
	if home != prefetch.Disk {
		b.entry.Keep()
	}
	s.letGo(b)
}

func (s *Store) letGo(b *block) {
	b.entry.Release()
	s.shares.held -= ramcache.Cost(b.held.room)
	b.entry, b.held, b.wantedSoon = nil, cargo{}, false
}
