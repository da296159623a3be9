package ramcache

// This file moves bytes between their states. All of it runs under Cache.mu.

// room is the budget that no reference holds.
func (c *Cache) room() int64 { return c.ram.Free() + c.spares.bytes + c.idleBytes }

// available reports whether an entry of the given size can be had now, without
// passing a waiter.
func (c *Cache) available(size int64) bool {
	return !c.closed && size >= 0 && c.waiters.oldest() == nil && Cost(size) <= c.room()
}

// capacity is what ristretto may hold: its share, or less if references outside
// it leave less. joining is what is about to pass from those to ristretto.
func (c *Cache) capacity(joining int64) int64 {
	return min(c.share, c.ram.Free()+c.spares.bytes+c.keptBytes+joining)
}

// allocate gives e, which must fit in the room, a buffer and its first reference.
func (c *Cache) allocate(e *Entry) error {
	for {
		if e.buf = c.spares.takeSized(e.cost); e.buf != nil {
			c.ram.Reserved.Add(-e.cost)
			break
		}
		if e.cost <= c.ram.Free() || !c.reclaim() {
			if err := c.ram.Charge(e.cost); err != nil {
				return err
			}
			e.buf = &buffer{cost: e.cost}
			break
		}
	}
	if e.scratch {
		c.ram.Reserved.Add(e.cost)
	}
	e.refs = 1
	c.referenced++
	return nil
}

// reclaim takes one step towards more free budget, and reports whether there
// was one to take. An evicted entry's buffer becomes a spare first, so that an
// entry of the same size can have it as it is.
func (c *Cache) reclaim() bool {
	switch {
	case c.spares.bytes > 0:
		c.retireSpare()
	case c.idleBytes > 0:
		c.evictStalest()
	default:
		return false
	}
	return true
}

// settle enforces the share and the budget, then serves waiters from what is left.
func (c *Cache) settle() {
	for c.keptBytes > c.share && c.idleBytes > 0 {
		c.evictStalest()
	}
	for c.closed || c.ram.Free() < 0 {
		if !c.reclaim() {
			break
		}
	}
	c.serveWaiters()
}

// admit asks ristretto to hold e, and lets go of what it evicts.
func (c *Cache) admit(e *Entry, capacity int64) bool {
	admitted, victims := c.policy.admit(e, capacity)
	for _, v := range victims {
		v.kept, v.evicted = false, true
		c.keptBytes -= v.cost
		if v.refs == 0 {
			c.drop(v.key)
		}
	}
	if admitted {
		e.kept, e.evicted = true, false
		c.keptBytes += e.cost
	}
	return admitted
}

// unkeep takes e from ristretto.
func (c *Cache) unkeep(e *Entry) {
	if e.kept {
		e.kept = false
		c.keptBytes -= e.cost
		c.policy.remove(e.key)
	}
}

// rest makes e idle.
func (c *Cache) rest(e *Entry) {
	c.clock++
	e.idleSince = c.clock
	c.idle.push(&e.idle, e)
	c.idleBytes += e.cost
}

// wake undoes rest.
func (c *Cache) wake(e *Entry) {
	c.idle.remove(&e.idle)
	c.idleBytes -= e.cost
}

// evictStalest evicts by recency, for ristretto cannot be asked for a victim.
func (c *Cache) evictStalest() {
	e := c.idle.oldest()
	e.evicted = true
	c.drop(e.key)
}

// drop forgets key's entry, if it has one, and frees it if it is idle.
func (c *Cache) drop(key Key) {
	e := c.index[key]
	if e == nil {
		return
	}
	c.forget(e)
	if e.refs == 0 {
		c.wake(e)
		c.free(e)
	}
}

// forget leaves e to its references alone.
func (c *Cache) forget(e *Entry) {
	c.unkeep(e)
	if c.index[e.key] == e {
		delete(c.index, e.key)
	}
}

// free takes the buffer from an entry that nothing holds any more.
func (c *Cache) free(e *Entry) {
	if e.evicted && e.published {
		c.ram.Evictions.Inc()
		c.ram.BytesEvicted.Add(e.cost)
	}
	if e.scratch {
		c.ram.Reserved.Add(-e.cost)
	}
	if e.buf.mem == nil {
		c.credit(e.cost)
	} else {
		c.spares.put(e.buf, e.evicted)
		c.ram.Reserved.Add(e.cost)
	}
	e.buf = nil
}

func (c *Cache) retireSpare() {
	b := c.spares.takeLeastWanted()
	c.ram.Reserved.Add(-b.cost)
	c.backing.retire(b)
	c.credit(b.cost)
}

func (c *Cache) credit(n int64) {
	if err := c.ram.Credit(n); c.ledgerErr == nil {
		c.ledgerErr = err
	}
}
