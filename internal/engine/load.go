package engine

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// load brings one block to the top tier, for all who wait for it. It runs under
// its model's context and no caller's, so that each of them can give up alone.
type load struct {
	block        *block
	consumer     *Consumer // whose lane it takes
	firstOfGroup bool
	first        bool // of its block

	// Guarded by Engine.mu.
	fetch  *host.Fetch
	cancel context.CancelCauseFunc
	wanted int
	spared int64 // put down to a lease as read, and then taken from another device

	// queued closes when the last copy is queued, and the fields below are final.
	queued chan struct{}
	from   stats.Tier
	end    *vram.Fence // nil if the host did the copying
	err    error
}

// start is called with Engine.mu held.
func (l *load) start(order host.Order) {
	b, c := l.block, l.consumer
	order.Evicted, order.Roomy = b.evicted, c.engine.policy.Roomy()
	ctx, cancel := context.WithCancelCause(b.placement.ctx)
	fetch := b.onHost().Fetch(c.lane, order)
	l.fetch, l.cancel, l.from, b.uploaded = fetch, cancel, fetch.From, fetch.Uploaded
	if fetch.Read > 0 {
		b.read = fetch.Read
	}
	c.work.Add(1)
	b.placement.work.Go(func() {
		defer c.work.Done()
		defer cancel(nil)
		defer fetch.Landed()
		end, err := fetch.Run(ctx, b.bind)
		if l.finish(end, err) && end != nil {
			<-end.Done()
			l.arrive()
		}
	})
}

// finish reports whether the load succeeded.
func (l *load) finish(end *vram.Fence, err error) bool {
	b, e := l.block, l.consumer.engine
	if end != nil {
		e.pool.Used(end, b.memory)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	l.fetch.Done()
	if errors.Is(err, host.ErrAbandoned) && l.wanted > 0 { // somebody came after all
		l.start(host.Order{Demand: true})
		return false
	}
	if host.LostPacking(err) {
		e.counters.FallbackDispatches.Inc()
		l.start(host.Order{Demand: l.wanted > 0, Raw: true})
		return false
	}
	if l.first {
		e.port.NoteFirstLoad(-1)
	}
	l.end, l.err = end, err
	delete(e.loads, l)
	if err != nil {
		e.policy.Drop(b.policy)
	} else {
		l.succeed()
	}
	e.policy.Unhold(b.policy)
	close(l.queued)
	e.serve()
	return err == nil
}

func (l *load) succeed() {
	b := l.block
	b.filled = true
	b.placement.counters.Resident.Add(b.onHost().Len())
	if l.firstOfGroup && b.placement.reservation == nil {
		l.consumer.engine.counters.LayersLoaded.Inc()
	}
	if l.fetch.Spared {
		l.spared, b.read = l.fetch.Read-b.read, 0
	}
	if l.end == nil {
		b.load = nil
	}
}

// arrive spares later acquires the wait for a copy that has ended.
func (l *load) arrive() {
	e := l.consumer.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if l.block.load == l && l.end.Passed() {
		l.block.load = nil
	}
}

// wait waits until the load is queued or has failed.
func (l *load) wait(ctx context.Context) error {
	select {
	case <-l.queued:
		return nil
	case <-l.consumer.engine.alive.Done(): // the load may be stuck in a read
		return l.consumer.engine.Err()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// abandonLoads abandons the unfinished loads that match, and returns one of them if there are any.
func (e *Engine) abandonLoads(matches func(*load) bool) (one *load) {
	for l := range e.loads {
		if matches(l) {
			l.abandon()
			one = l
		}
	}
	return one
}

// want is called with Engine.mu held, as is abandon.
func (l *load) want() {
	l.wanted++
	l.fetch.Promote()
}

// abandon cancels the load unless somebody waits for it.
func (l *load) abandon() {
	if _, unfinished := l.consumer.engine.loads[l]; unfinished && l.wanted == 0 {
		l.cancel(host.ErrAbandoned)
		l.fetch.Abandon()
	}
}
