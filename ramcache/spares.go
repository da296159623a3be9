package ramcache

// spares holds the buffers that are mapped and charged but belong to no entry.
type spares struct {
	byCost map[int64]*list[buffer]
	// Buffers that their holders gave up, a staging ring's for one, are likely
	// to be wanted again soon. So those of evicted entries are retired first.
	evicted, released list[buffer]
	bytes             int64
}

func (s *spares) put(b *buffer, evicted bool) {
	if s.byCost[b.cost] == nil {
		s.byCost[b.cost] = new(list[buffer])
	}
	s.byCost[b.cost].push(&b.byCost, b)
	b.queue = &s.released
	if evicted {
		b.queue = &s.evicted
	}
	b.queue.push(&b.byAge, b)
	s.bytes += b.cost
}

// takeSized removes the newest buffer of the given cost, which is the likeliest
// to be in the CPU's cache. It returns nil if there is none.
func (s *spares) takeSized(cost int64) *buffer {
	same := s.byCost[cost]
	if same == nil || same.back == nil {
		return nil
	}
	b := same.back.value
	s.remove(b)
	return b
}

// takeLeastWanted removes the buffer to retire next. There must be one.
func (s *spares) takeLeastWanted() *buffer {
	b := s.evicted.oldest()
	if b == nil {
		b = s.released.oldest()
	}
	s.remove(b)
	if s.byCost[b.cost].oldest() == nil {
		delete(s.byCost, b.cost)
	}
	return b
}

func (s *spares) remove(b *buffer) {
	s.byCost[b.cost].remove(&b.byCost)
	b.queue.remove(&b.byAge)
	s.bytes -= b.cost
}
