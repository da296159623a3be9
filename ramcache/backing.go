package ramcache

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/tierstore/tierstore/stats"
)

// buffer is room that is charged to the ledger. It gets memory at first use and
// keeps it from one entry to the next.
type buffer struct {
	cost int64

	// Its places among the spares, guarded by Cache.mu.
	byCost, byAge node[buffer]
	queue         *list[buffer]

	filling sync.Mutex // held while mem is being made
	mem     []byte
	pinned  atomic.Bool
}

// backing makes and destroys the memory behind buffers: all the slow calls.
//
// The ledger is credited as soon as a buffer is retired, but unpinning it can
// wait long for the device. So backing keeps its own count of what is mapped,
// and holds new memory back until the old has really gone.
type backing struct {
	pin      Pinner
	counters *stats.Counters

	mu        sync.Mutex
	destroyed sync.Cond
	mapped    int64
	retired   []*buffer // while it is not empty, reap is running
	failure   error     // the first failure to destroy
}

func newBacking(pin Pinner, c *stats.Counters) *backing {
	k := &backing{pin: pin, counters: c}
	k.destroyed.L = &k.mu
	return k
}

// memory returns b's memory, mapping and pinning it if it has none yet.
func (k *backing) memory(b *buffer) ([]byte, error) {
	b.filling.Lock()
	defer b.filling.Unlock()
	if b.mem != nil {
		return b.mem, nil
	}
	k.claim(b.cost)
	mem, err := mapMemory(b.cost)
	if err != nil {
		k.unclaim(b.cost)
		return nil, fmt.Errorf("mapping %d bytes of RAM: %w: lower the RAM budget, or raise vm.max_map_count", b.cost, err)
	}
	b.mem = mem
	if k.pin == nil {
		return mem, nil
	}
	if k.pin.Pin(mem) == nil {
		b.pinned.Store(true)
	} else {
		k.counters.PinFailures.Inc()
	}
	return mem, nil
}

func (k *backing) claim(n int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for len(k.retired) > 0 && n > k.counters.RAM.Budget()-k.mapped {
		k.destroyed.Wait()
	}
	k.mapped += n
}

func (k *backing) unclaim(n int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.mapped -= n
	k.destroyed.Broadcast()
}

// retire has b's memory destroyed in the background.
func (k *backing) retire(b *buffer) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.retired = append(k.retired, b)
	if len(k.retired) == 1 {
		go k.reap()
	}
}

func (k *backing) reap() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for len(k.retired) > 0 {
		b := k.retired[0]
		k.mu.Unlock()
		err := k.destroy(b)
		k.mu.Lock()
		if k.failure == nil {
			k.failure = err
		}
		k.retired = k.retired[1:]
		k.mapped -= b.cost
		k.destroyed.Broadcast()
	}
}

func (k *backing) destroy(b *buffer) error {
	if b.pinned.Load() {
		if err := k.pin.Unpin(b.mem); err != nil {
			// The driver still ties these addresses to the old pages. Were they
			// mapped again, a copy from them would deliver the old bytes.
			return errors.Join(fmt.Errorf("unpinning %d bytes of RAM: %w", b.cost, err), abandonMemory(b.mem))
		}
	}
	err := unmapMemory(b.mem)
	if errors.Is(err, syscall.ENOMEM) { // at vm.max_map_count, a mapping that merged with its neighbours cannot be split
		err = abandonMemory(b.mem)
	}
	if err != nil {
		return fmt.Errorf("unmapping %d bytes of RAM: %w", b.cost, err)
	}
	return nil
}

// drain waits until all that was retired is gone.
func (k *backing) drain() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for len(k.retired) > 0 {
		k.destroyed.Wait()
	}
}

func (k *backing) err() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.failure
}
