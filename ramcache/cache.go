package ramcache

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/stats"
)

// Key names an entry. The caller numbers its blocks in any way it likes.
type Key uint64

// Pinner makes memory fit for a device to copy from. Calls are concurrent, and
// Unpin gets the slice that Pin got.
type Pinner interface {
	Pin(mem []byte) error
	Unpin(mem []byte) error
}

// Cache is the RAM tier. It is safe for concurrent use.
//
// Every charged byte is in one of three states: referenced; idle, in an entry
// that only ristretto holds; or spare. The last two can be reclaimed at once.
type Cache struct {
	ram     *stats.Memory
	backing *backing

	mu         sync.Mutex
	policy     *policy
	index      map[Key]*Entry // published or being filled
	referenced int            // entries with references
	idle       list[Entry]    // least recently used first
	idleBytes  int64
	keptBytes  int64 // held by ristretto, idle or not
	share      int64
	spares     spares
	waiters    list[waiter]
	clock      uint64 // orders releases and offers
	ledgerErr  error  // the first credit that the ledger refused
	closed     bool
}

// New returns an empty cache that keeps its accounts, and its budget, in c.RAM.
// With a nil pin, memory is left unpinned.
func New(budget int64, pin Pinner, c *stats.Counters) (*Cache, error) {
	if budget < 0 {
		return nil, fmt.Errorf("the RAM budget is %d bytes: it cannot be negative", budget)
	}
	p, err := newPolicy()
	if err != nil {
		return nil, fmt.Errorf("starting the RAM cache: %w", err)
	}
	c.RAM.SetBudget(budget)
	return &Cache{
		ram:     &c.RAM,
		backing: newBacking(pin, c),
		policy:  p,
		index:   make(map[Key]*Entry),
		share:   math.MaxInt64,
		spares:  spares{byCost: make(map[int64]*list[buffer])},
	}, nil
}

// Get returns a reference to key's published entry, or nil. Either way it
// counts an access, by which ristretto judges the key.
func (c *Cache) Get(key Key) *Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.policy.countAccess(key)
	e := c.index[key]
	if e == nil || !e.published {
		return nil
	}
	if e.refs == 0 {
		c.wake(e)
		c.referenced++
	}
	e.refs++
	return e
}

// Has reports whether Get would find key. It counts no access.
func (c *Cache) Has(key Key) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.index[key]
	return !c.closed && e != nil && e.published
}

// Offer returns a new entry for key if ristretto admits it. It returns nil if
// not, if there is no room without waiting, or if key already has an entry.
func (c *Cache) Offer(key Key, size int64) *Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.available(size) || c.index[key] != nil {
		return nil
	}
	cost, capacity := Cost(size), c.capacity(0)
	if cost > capacity-c.keptBytes && !c.worthEvictingFor(key) {
		return nil
	}
	e := &Entry{cache: c, key: key, size: size, cost: cost}
	if !c.admit(e, capacity) {
		return nil
	}
	if c.allocate(e) != nil {
		c.forget(e)
		return nil
	}
	c.index[key] = e
	return e
}

func (c *Cache) worthEvictingFor(key Key) bool {
	stalest := c.idle.oldest()
	c.clock++
	return stalest != nil && c.policy.recurs(key, stalest.idleSince, c.clock)
}

// Take returns a new entry for key, evicting unreferenced entries as needed and
// dropping any that key had. If references leave no room, or Scratch is waiting
// for it, Take returns nil and changes nothing.
func (c *Cache) Take(key Key, size int64) *Entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.available(size) {
		return nil
	}
	c.drop(key)
	e := &Entry{cache: c, key: key, size: size, cost: Cost(size)}
	if c.allocate(e) != nil {
		return nil
	}
	c.index[key] = e
	return e
}

// Drop forgets key, even if its entry is still being filled. The memory goes
// with the last reference.
func (c *Cache) Drop(key Key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.policy.misses, key)
	c.drop(key)
}

// SetShare limits what ristretto may fill to n bytes, and evicts down to that.
// The default is the whole budget. Leave room for staging, or its buffers and
// ristretto's entries will keep displacing each other.
func (c *Cache) SetShare(n int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.share = max(n, 0)
	c.settle()
}

// SetBudget changes the budget, and evicts and unmaps down to it. It returns
// what references still hold over the budget, which drains as they go.
func (c *Cache) SetBudget(n int64) (over int64) {
	c.mu.Lock()
	c.ram.SetBudget(max(n, 0))
	c.failOversized()
	c.settle()
	over = max(-c.ram.Free(), 0)
	c.mu.Unlock()
	c.backing.drain()
	return over
}

// Trim gives the spare buffers back to the operating system. Entries stay.
func (c *Cache) Trim() {
	c.mu.Lock()
	for c.spares.bytes > 0 {
		c.retireSpare()
	}
	c.mu.Unlock()
	c.backing.drain()
}

// Close frees all that is not referenced, and fails waiting calls of Scratch.
// Referenced entries are reported in the error. They stay valid, and each is
// freed after its last Release; Close may be called again to wait for that.
func (c *Cache) Close() error {
	c.mu.Lock()
	if !c.closed {
		for w := c.waiters.oldest(); w != nil; w = c.waiters.oldest() {
			c.answer(w, errClosed)
		}
		for key, e := range c.index {
			if e.refs == 0 {
				c.drop(key)
			} else {
				c.unkeep(e)
			}
		}
		c.policy.close()
		c.closed = true
		c.settle()
	}
	err := errors.Join(c.leaks(), c.ledgerErr)
	c.mu.Unlock()
	c.backing.drain()
	return errors.Join(err, c.backing.err())
}

func (c *Cache) leaks() error {
	if c.referenced == 0 {
		return nil
	}
	const shown = 8
	keys := slices.Sorted(maps.Keys(c.index))
	return fmt.Errorf("%d RAM entries (%d bytes, first keys %v) are still referenced: release them before closing",
		c.referenced, c.ram.Used(), keys[:min(len(keys), shown)])
}
