package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/stats"
)

const (
	softCap   = 32 << 20  // for kernels that nobody holds
	hardLimit = 512 << 20 // for all
)

var errClosed = errors.New("the kernel cache is closed")

// cache keeps compiled code and loaded modules in memory, and builds each once.
//
// A build runs in a goroutine of the cache's own, so that a caller who gives up
// fails no other, and with no lock held, so that it delays no hit.
type cache struct {
	device  device
	account *stats.KernelCache
	softCap int64

	ctx    context.Context // of the builds; it ends at close
	cancel context.CancelFunc
	builds sync.WaitGroup

	mu      sync.Mutex
	entries map[string]*entry
	clock   int64 // counts requests
}

// entry is one kernel. Its code is charged once, and once more while it is
// loaded, since the driver does not tell a module's size.
type entry struct {
	key        string
	code       []byte
	build      *build // nil while no module is loaded or on its way
	holders    int    // handles, waiters, and a build under way
	uses, last int64
}

// build is one attempt to have a module. Its result is fixed when done is closed.
type build struct {
	done chan struct{}
	module
	err error
}

// builder makes a module that memory has no code for.
type builder func(context.Context) (module, error)

// handle keeps a module loaded until its release.
type handle struct {
	module, function uintptr
	release          func() error // call it only when the kernel's launches have finished
}

func newCache(d device, account *stats.KernelCache) *cache {
	account.Bytes.SetBudget(hardLimit)
	c := &cache{device: d, account: account, softCap: softCap, entries: map[string]*entry{}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	return c
}

// get returns the named kernel of the module that key stands for.
func (c *cache) get(ctx context.Context, key, name string, create builder) (handle, error) {
	if ctx.Err() != nil {
		return handle{}, context.Cause(ctx)
	}
	e, b, hit := c.join(key, name, create)
	if e == nil {
		return handle{}, errClosed
	}
	select {
	case <-ctx.Done():
		return handle{}, errors.Join(context.Cause(ctx), c.release(e))
	case <-b.done:
	}
	if b.err != nil {
		return handle{}, errors.Join(b.err, c.release(e))
	}
	if hit {
		c.account.Hits.Inc()
	}
	return handle{b.id, b.function, sync.OnceValue(func() error { return c.release(e) })}, nil
}

// join holds the entry of key, and starts a build unless it has one. A closed cache gives no entry.
func (c *cache) join(key, name string, create builder) (e *entry, b *build, hit bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		return nil, nil, false
	}
	if e, hit = c.entries[key]; !hit {
		e = &entry{key: key}
		c.entries[key] = e
	}
	c.clock++
	e.holders, e.uses, e.last = e.holders+1, e.uses+1, c.clock
	if e.build == nil {
		if code := e.code; code != nil {
			create = func(context.Context) (module, error) { return load(c.device, name, code) }
		}
		e.build = &build{done: make(chan struct{})}
		e.holders++
		c.builds.Go(func() { c.run(e, create) })
	}
	return e, e.build, hit
}

func (c *cache) run(e *entry, create builder) {
	b := e.build
	defer close(b.done)
	b.module, b.err = create(c.ctx)
	if b.err == nil {
		if err := c.admit(e); err != nil {
			b.err = errors.Join(err, c.device.UnloadModule(b.id))
		}
	}
	if b.err != nil {
		c.mu.Lock()
		b.err = errors.Join(b.err, c.forget(e))
		c.mu.Unlock()
	}
	// Should this fail to unload a module, the device is lost, and its next launch says so.
	_ = c.release(e)
}

// admit charges for the module that e has just loaded, and for its code if that is new.
func (c *cache) admit(e *entry) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	code := e.build.code
	if err := c.account.Bytes.Charge(int64(2*len(code) - len(e.code))); err != nil {
		return err
	}
	if e.code == nil {
		c.account.Entries.Add(1)
	}
	e.code = code
	return nil
}

// forget drops an entry that has no module. The lock is held.
func (c *cache) forget(e *entry) error {
	delete(c.entries, e.key)
	if e.code != nil {
		c.account.Entries.Add(-1)
	}
	return c.account.Bytes.Credit(int64(len(e.code)))
}

func (c *cache) release(e *entry) error {
	c.mu.Lock()
	e.holders--
	c.mu.Unlock()
	return c.trim()
}

// trim brings what nobody holds under the cap. Unloading may wait for the device, and so is done unlocked.
func (c *cache) trim() error {
	modules, err := c.evict()
	for _, id := range modules {
		err = errors.Join(err, c.device.UnloadModule(id))
	}
	return err
}

// evict takes from the least used entries first the module, and then the code.
// It returns the modules to unload.
func (c *cache) evict() (modules []uintptr, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	closed := c.ctx.Err() != nil
	excess := -c.softCap
	if closed {
		excess = 0
	}
	idle := slices.DeleteFunc(slices.Collect(maps.Values(c.entries)), func(e *entry) bool { return e.holders > 0 })
	for _, e := range idle {
		excess += int64(len(e.code))
		if e.build != nil {
			excess += int64(len(e.code))
		}
	}
	slices.SortFunc(idle, func(a, b *entry) int { return cmp.Or(cmp.Compare(a.uses, b.uses), cmp.Compare(a.last, b.last)) })
	for _, e := range idle {
		size := int64(len(e.code))
		if excess > 0 && e.build != nil {
			modules, e.build = append(modules, e.build.id), nil
			excess, err = excess-size, errors.Join(err, c.account.Bytes.Credit(size))
		}
		if excess > 0 {
			excess, err = excess-size, errors.Join(err, c.forget(e))
			if !closed {
				c.account.Evictions.Inc()
			}
		}
	}
	return modules, err
}

// close waits for a compilation under way, and unloads every module. One that
// is still held is reported, and goes at its release.
func (c *cache) close() error {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.builds.Wait()
	err := c.trim()

	c.mu.Lock()
	defer c.mu.Unlock()
	if held := len(c.entries); held > 0 {
		err = errors.Join(err, fmt.Errorf("%d kernel(s) are still in use: release them before closing the cache", held))
	}
	return err
}
