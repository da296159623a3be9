package ramcache

import "errors"

var errReleased = errors.New("the RAM entry was used after its last Release")

// Entry is a counted reference to one buffer. Each Entry that the Cache
// returns, and each Retain, needs one Release.
type Entry struct {
	cache      *Cache
	key        Key
	size, cost int64
	scratch    bool

	// The rest is guarded by cache.mu.
	buf       *buffer
	refs      int
	published bool
	kept      bool // ristretto holds it
	evicted   bool // ristretto let it go, so its end counts as an eviction
	idle      node[Entry]
	idleSince uint64
}

// Bytes returns the entry's memory, page-aligned and valid until the last
// Release. A new entry holds whatever its buffer held before.
//
// The first call may be slow: it waits for displaced buffers to be unmapped,
// then maps and pins. Do not make it under a lock.
func (e *Entry) Bytes() ([]byte, error) {
	b := e.buffer()
	if b == nil {
		return nil, errReleased
	}
	mem, err := e.cache.backing.memory(b)
	if err != nil {
		return nil, err
	}
	return mem[:e.size:e.size], nil
}

// Pinned reports whether the memory that Bytes returned is pinned.
func (e *Entry) Pinned() bool {
	b := e.buffer()
	return b != nil && b.pinned.Load()
}

func (e *Entry) buffer() *buffer {
	e.cache.mu.Lock()
	defer e.cache.mu.Unlock()
	if e.refs == 0 {
		return nil
	}
	return e.buf
}

// Publish declares the entry filled, so that Get finds it. An entry that is
// released unpublished is discarded.
func (e *Entry) Publish() {
	e.cache.mu.Lock()
	defer e.cache.mu.Unlock()
	e.published = true
}

// Retain adds a reference to one that the caller already holds.
func (e *Entry) Retain() {
	e.cache.mu.Lock()
	defer e.cache.mu.Unlock()
	if e.refs > 0 {
		e.refs++
	}
}

// Keep hands a published entry to ristretto, which may let it outlive its
// references. It does nothing to one that is unpublished or dropped.
func (e *Entry) Keep() {
	c := e.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed && e.published && !e.kept && c.index[e.key] == e {
		c.admit(e, c.capacity(e.cost))
	}
}

// Release gives up one reference.
func (e *Entry) Release() {
	c := e.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if e.refs == 0 {
		return
	}
	if e.refs--; e.refs > 0 {
		return
	}
	c.referenced--
	if e.kept && e.published {
		c.rest(e)
	} else {
		c.forget(e)
		c.free(e)
	}
	c.settle()
}
