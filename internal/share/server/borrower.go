package server

import (
	"context"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/roster"
)

// exitPatience is how long a process that has closed its files may take to end. One that takes longer has called exec.
const exitPatience = 3 * time.Second

// borrower is what a server keeps for one client that leases through its socket.
// Each of the client's consumers has a stand-in here, on a stream with no work of its own.
type borrower struct {
	server  *Server
	engine  *engine.Engine
	account *engine.Account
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

	mu        sync.Mutex
	ended     bool
	models    map[uint64]*roster.Model
	lastModel uint64
	consumers map[int]*standIn
	leases    map[uint64]held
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

func (s *Server) newBorrower(c *control.Session, e *engine.Engine) *borrower {
	b := &borrower{
		server: s, engine: e, session: c, name: c.Peer.String(),
		models: map[uint64]*roster.Model{}, consumers: map[int]*standIn{}, leases: map[uint64]held{}, slabs: map[uint64]int64{},
	}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	b.outbox.wake = make(chan struct{}, 1)
	b.account = e.NewAccount(b.name, s.Quota, b)
	return b
}

// start sends recalls until the client has gone for good.
func (b *borrower) start(lifeline *os.File) {
	set := &b.server.borrowers
	set.change(func(all []*borrower) []*borrower { return append(all, b) })
	gone := b.session.Peer.Gone(b.ctx, lifeline, exitPatience)
	set.running.Go(func() {
		defer b.end()
		for connected := b.session.Context().Done(); ; {
			select {
			case <-b.outbox.wake:
				b.sendRecalls()
			case <-connected: // while the process lives, its kernels may be reading
				connected = nil
				if leases, mapped := b.Holdings(); leases == 0 && mapped == 0 {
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

// Holdings implements [engine.Client].
func (b *borrower) Holdings() (leases int, mapped int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, size := range b.slabs {
		mapped += size
	}
	return len(b.leases), mapped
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
		b.account.Close()
		b.returned(wire.Recalled{Kept: true})
		b.server.borrowers.change(func(all []*borrower) []*borrower {
			return slices.DeleteFunc(all, func(other *borrower) bool { return other == b })
		})
	})
}
