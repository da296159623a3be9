package tiered

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

const (
	// maxConsumers bounds the streams that one client can make the server create.
	maxConsumers = 1024
	// keptPatience is how long a call waits for clients to give up the leases that they only keep.
	keptPatience = time.Second
	// exitPatience is how long a process that has closed its files may take to end. One that takes longer has called exec.
	exitPatience = 3 * time.Second
)

// borrower is what a store keeps for one client that leases through its socket.
// Each of the client's consumers has a stand-in here, on a stream with no work of its own.
type borrower struct {
	store   *Store
	session *control.Session
	name    string
	ctx     context.Context // ends when the borrower does
	cancel  context.CancelFunc
	ending  sync.Once

	// Recalls are queued, since they arise under locks and a client may be slow to read.
	outbox struct {
		sync.Mutex
		wire.Recalled
		wake     chan struct{}
		answered chan struct{} // closes when the client has given up what it keeps
	}

	mu        sync.Mutex // before Store.mu
	ended     bool
	models    map[uint64]*Model
	lastModel uint64
	consumers map[int]*standIn
	leases    map[uint64]*Lease
	slabs     map[uint64]int64 // that the client may have mapped, with their sizes
}

type standIn struct {
	*Consumer
	stream vram.StreamID
	leases int
	ended  bool
}

// borrowerSet has a lock of its own, under which nothing else is locked.
type borrowerSet struct {
	mu      sync.Mutex
	members []*borrower
	running sync.WaitGroup
}

func (set *borrowerSet) list() []*borrower {
	set.mu.Lock()
	defer set.mu.Unlock()
	return set.members
}

func (set *borrowerSet) change(edit func([]*borrower) []*borrower) {
	set.mu.Lock()
	defer set.mu.Unlock()
	set.members = edit(slices.Clone(set.members))
}

func (s *Store) newBorrower(c *control.Session) *borrower {
	b := &borrower{
		store: s, session: c, name: c.Peer.String(),
		models: map[uint64]*Model{}, consumers: map[int]*standIn{}, leases: map[uint64]*Lease{}, slabs: map[uint64]int64{},
	}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	b.outbox.wake = make(chan struct{}, 1)
	return b
}

// start sends recalls until the client has gone for good.
func (b *borrower) start(lifeline *os.File) {
	set := &b.store.borrowers
	set.change(func(all []*borrower) []*borrower { return append(all, b) })
	gone := b.session.Peer.Gone(b.ctx, lifeline, exitPatience)
	set.running.Go(func() {
		defer b.end()
		for connected := b.session.Context().Done(); ; {
			select {
			case <-b.outbox.wake:
				b.sendRecalls()
			case <-connected: // while the process lives, its kernels may be reading
				if connected = nil; b.status().idle() {
					return
				}
			case <-gone:
				return
			case <-b.ctx.Done():
				return
			}
		}
	})
}

func (b *borrower) status() ClientStatus {
	b.mu.Lock()
	defer b.mu.Unlock()
	status := ClientStatus{Name: b.name, Leases: len(b.leases)}
	for _, size := range b.slabs {
		status.MappedBytes += size
	}
	return status
}

// hold enters a lease under the client's number. If the client may keep it past
// its use, each group becomes a lease of its own, so that each can end alone.
func (b *borrower) hold(ctx context.Context, id uint64, l *Lease) (keep bool, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	c := b.consumers[l.consumer.client.consumer]
	if ctx.Err() != nil { // its release may have come and gone
		return false, context.Cause(ctx)
	}
	if b.ended || c == nil {
		return false, errConsumerClosed
	}
	for i := range uint64(max(len(l.groups), 1)) {
		if b.leases[id+i] != nil {
			return false, fmt.Errorf("%w: lease %d is in use", ErrArgument, id+i)
		}
	}
	s, leases := b.store, []*Lease{l}
	s.mu.Lock()
	defer s.mu.Unlock()
	if keep = s.policy.Roomy() && len(s.waiters) == 0 && !s.closed && len(l.groups) > 0; keep {
		s.keptOut, leases = true, l.split()
	}
	for i, part := range leases {
		b.leases[id+uint64(i)] = part
	}
	c.leases += len(leases)
	return keep, nil
}

// split replaces the lease by one for each group. It is called with Store.mu held.
func (l *Lease) split() []*Lease {
	l.consumer.store.trace.released(l) // as a replay should see it: the room is there for the asking
	l.unlist()
	parts := make([]*Lease, len(l.groups))
	for i := range parts {
		parts[i] = &Lease{consumer: l.consumer, model: l.model, groups: l.groups[i : i+1]}
		parts[i].list()
	}
	return parts
}

func (b *borrower) release(ids []uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range ids {
		l := b.leases[id]
		if l == nil {
			continue
		}
		delete(b.leases, id)
		if err := l.Release(); err != nil {
			b.store.opts.Logger.Warn("releasing for a client", "client", b.name, "error", err)
		}
		b.consumers[l.consumer.client.consumer].leases--
		b.tidyConsumer(l.consumer.client.consumer)
	}
}

func (b *borrower) endConsumer(id int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if c := b.consumers[id]; c != nil {
		c.ended = true
		b.tidyConsumer(id)
	}
}

// tidyConsumer closes a stand-in once its leases are gone.
func (b *borrower) tidyConsumer(id int) {
	if c := b.consumers[id]; c.ended && c.leases == 0 {
		delete(b.consumers, id)
		b.store.borrowers.running.Go(c.close)
	}
}

func (c *standIn) close() {
	for c.Close() != nil && c.stillOpen() { // an acquire that was cancelled is still letting go
		time.Sleep(time.Millisecond)
	}
	if err := c.store.dev.DestroyStream(c.stream); err != nil {
		c.store.opts.Logger.Warn("ending a client's consumer", "error", err)
	}
}

func (c *Consumer) stillOpen() bool {
	c.store.mu.Lock()
	defer c.store.mu.Unlock()
	return !c.closed
}

func (b *borrower) detach(id uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m := b.models[id]; m != nil {
		delete(b.models, id)
		b.store.borrowers.running.Go(m.leave)
	}
}

func (b *borrower) countHits(hits map[uint64]int64) {
	for id, n := range hits {
		if m, err := b.model(id); err == nil {
			m.counters.Hits(b.store.topTier, n)
		}
	}
}

func (b *borrower) model(id uint64) (*Model, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if m := b.models[id]; m != nil {
		return m, nil
	}
	if 0 < id && id <= b.lastModel { // the client's Unload overtook this call
		return nil, fmt.Errorf("the model is %w: it was unloaded", ErrClosed)
	}
	return nil, fmt.Errorf("%w: no model is attached as %d", ErrArgument, id)
}

func (b *borrower) resolve(p wire.Use) (c *Consumer, m *Model, names []string, err error) {
	if m, err = b.model(p.Model); err != nil {
		return nil, nil, nil, err
	}
	for _, i := range p.Groups {
		if i < 0 || i >= len(m.groups) {
			return nil, nil, nil, fmt.Errorf("%w: %s has no group %d", ErrArgument, quote(m.name), i)
		}
		names = append(names, m.groups[i].Name)
	}
	c, err = b.consumer(p.Consumer)
	return c, m, names, err
}

func (b *borrower) consumer(id int) (*Consumer, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch c := b.consumers[id]; {
	case b.ended || c != nil && c.ended:
		return nil, errConsumerClosed
	case c != nil:
		return c.Consumer, nil
	case len(b.consumers) >= maxConsumers:
		return nil, fmt.Errorf("%w: a client may have %d consumers; close some", ErrArgument, maxConsumers)
	}
	s := b.store
	stream, err := s.dev.NewStream()
	if err != nil {
		return nil, err
	}
	c := s.newConsumer(vram.Attach(s.dev, stream, s.counters), clientID{b.name, id})
	b.consumers[id] = &standIn{Consumer: c, stream: stream}
	return c, nil
}

// end gives up all that the client had. Its queued work must be over, or the store closing.
func (b *borrower) end() {
	b.ending.Do(func() {
		b.cancel()
		b.mu.Lock()
		b.ended = true
		leases, consumers := slices.Collect(maps.Keys(b.leases)), slices.Collect(maps.Keys(b.consumers))
		models, slabs := slices.Collect(maps.Keys(b.models)), slices.Collect(maps.Keys(b.slabs))
		b.mu.Unlock()
		b.returned(wire.Recalled{Slabs: slabs})
		b.release(leases)
		for _, id := range consumers {
			b.endConsumer(id)
		}
		for _, id := range models {
			b.detach(id)
		}
		b.store.borrowers.change(func(all []*borrower) []*borrower {
			return slices.DeleteFunc(all, func(other *borrower) bool { return other == b })
		})
	})
}

// endBorrowers is for a store that is closing, and has no lease out.
func (s *Store) endBorrowers() {
	for _, b := range s.borrowers.list() {
		b.end()
	}
	s.borrowers.running.Wait()
}
