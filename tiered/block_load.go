package tiered

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// errAbandoned ends a load that nobody wants. No caller sees it.
var errAbandoned = errors.New("abandoned")

// load brings one block to the top tier, for all who wait for it. It runs under
// its model's context and no caller's, so that each of them can give up alone.
type load struct {
	block        *block
	consumer     *Consumer // whose lane it takes
	firstOfGroup bool
	first        bool // of its block

	// Guarded by Store.mu.
	turn   *pipeline.Turn
	cancel context.CancelCauseFunc
	wanted int

	// queued closes when the last copy is queued, and the fields below are final.
	queued chan struct{}
	from   stats.Tier
	end    *vram.Fence // nil if the host did the copying
	err    error
}

// start chooses the block's way up and sets off. It is called with Store.mu held.
func (l *load) start(demand bool, c cargo) {
	b, s := l.block, l.consumer.store
	ctx, cancel := context.WithCancelCause(b.model.ctx)
	turn := s.pipe.NewTurn(demand)
	l.turn, l.cancel, l.from = turn, cancel, stats.NVMe

	var move func() (*vram.Fence, error)
	entry := s.throughRAM(b, c, turn)
	if entry != nil {
		c = b.held
	}
	if !c.packed && b.model.packs != nil && s.pipe.CannotUnpack() {
		s.counters.FallbackDispatches.Inc()
	}
	switch reading := b.reading; {
	case entry == nil:
		b.read = c.stored
		move = func() (*vram.Fence, error) { return l.consumer.lane.Stage(ctx, turn, c.Source, b.bind) }
	case reading == nil:
		l.from = stats.RAM
		upload := l.consumer.lane.Enqueue(turn, c.Source)
		move = func() (*vram.Fence, error) { return upload.Run(ctx, entry, b.bind) }
	default:
		move = func() (*vram.Fence, error) {
			if err := reading.wait(ctx); err != nil {
				return nil, err
			}
			return l.consumer.lane.Enqueue(turn, c.Source).Run(ctx, entry, b.bind)
		}
	}
	if s.ram != nil {
		b.uploaded = c.Len()
	}
	l.consumer.work.Add(1)
	b.model.work.Go(func() {
		defer l.consumer.work.Done()
		defer cancel(nil)
		end, err := move()
		if l.finish(end, err) && end != nil {
			<-end.Done()
			l.arrive()
		}
	})
}

// finish reports whether the load succeeded.
func (l *load) finish(end *vram.Fence, err error) bool {
	b, s := l.block, l.consumer.store
	if end != nil {
		s.pool.Used(end, b.memory)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	b.uploading = false
	s.tidyRAM(b)
	if errors.Is(err, errAbandoned) && l.wanted > 0 { // somebody came after all
		l.start(true, b.cargo())
		return false
	}
	if lostPacking(err) {
		s.counters.FallbackDispatches.Inc()
		b.forgetPacked()
		l.start(l.wanted > 0, b.raw())
		return false
	}
	if l.first {
		s.noteFirstLoad(-1)
	}
	l.end, l.err = end, err
	delete(s.loads, l)
	if err != nil {
		s.policy.Drop(b.policy)
	} else {
		b.filled = true
		b.model.counters.Resident.Add(b.source.Len())
		if l.firstOfGroup {
			s.counters.LayersLoaded.Inc()
		}
		if end == nil {
			b.load = nil
		}
	}
	s.policy.Unhold(b.policy)
	close(l.queued)
	s.serve()
	return err == nil
}

// arrive spares later acquires the wait for a copy that has ended.
func (l *load) arrive() {
	s := l.consumer.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.block.load == l && l.end.Passed() {
		l.block.load = nil
	}
}

// wait waits until the load is queued or has failed.
func (l *load) wait(ctx context.Context) error {
	select {
	case <-l.queued:
		return nil
	case <-l.consumer.store.alive.Done(): // the load may be stuck in a read
		return l.consumer.store.lost()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// abandonLoads abandons the unfinished loads that match, and returns one of them if there are any.
func (s *Store) abandonLoads(matches func(*load) bool) (one *load) {
	for l := range s.loads {
		if matches(l) {
			l.abandon()
			one = l
		}
	}
	return one
}

// want is called with Store.mu held, as is abandon.
func (l *load) want() {
	l.wanted++
	l.turn.Promote()
	if r := l.block.reading; r != nil {
		r.turn.Promote()
	}
}

// abandon cancels the load unless somebody waits for it.
func (l *load) abandon() {
	if _, unfinished := l.consumer.store.loads[l]; !unfinished || l.wanted > 0 {
		return
	}
	l.cancel(errAbandoned)
	if r := l.block.reading; r != nil {
		r.cancel(errAbandoned)
	}
}
