package tiered

import (
	"context"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
)

const (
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
