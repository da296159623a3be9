package ramcache

import "github.com/dgraph-io/ristretto/v2"

const (
	// frequencyCounters sizes ristretto's sketch, for tens of thousands of
	// entries in 400 KiB. Counts are halved after as many accesses.
	frequencyCounters = 1 << 17
	// accessBatch is how many accesses ristretto gathers before it counts them.
	accessBatch = 16
	// maxMisses bounds the memory of keys that were offered in vain.
	maxMisses = 1 << 17
)

// policy makes ristretto's admission and eviction synchronous. It only decides:
// the memory, and the index that Get reads, belong to the Cache, whose lock
// guards it.
type policy struct {
	lfu *ristretto.Cache[uint64, *Entry]
	// victims is appended to by ristretto's goroutine, only while admit waits for it.
	victims []*Entry
	misses  map[Key]uint64 // when each key was last offered to a full cache
}

func newPolicy() (*policy, error) {
	p := &policy{misses: make(map[Key]uint64)}
	var err error
	p.lfu, err = ristretto.NewCache(&ristretto.Config[uint64, *Entry]{
		NumCounters:        frequencyCounters,
		MaxCost:            1, // admit sets it
		BufferItems:        accessBatch,
		IgnoreInternalCost: true,
		OnEvict: func(item *ristretto.Item[*Entry]) {
			if item.Value != nil { // a victim can be named twice
				p.victims = append(p.victims, item.Value)
			}
		},
	})
	return p, err
}

// hash is SplitMix64's finalizer. Ristretto takes integer keys as they are, and
// this spreads them without ever mapping two to one.
func (k Key) hash() uint64 {
	x := uint64(k)
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func (p *policy) countAccess(key Key) { p.lfu.Get(key.hash()) }

// recurs notes that key is offered now, and reports whether it was offered
// after the given time too.
//
// Ristretto admits ties, so in a scan larger than the cache, where all counts
// are equal, each miss would evict an entry before its turn came again. Only a
// key that came twice while some entry lay unused is worth asking about, and
// in a scan none does.
func (p *policy) recurs(key Key, since, now uint64) bool {
	last := p.misses[key]
	if len(p.misses) >= maxMisses {
		clear(p.misses)
	}
	p.misses[key] = now
	return last > since
}

// admit asks for e to be held within capacity. There can be victims even if the
// answer is no.
func (p *policy) admit(e *Entry, capacity int64) (admitted bool, victims []*Entry) {
	p.lfu.UpdateMaxCost(capacity)
	// Set's result says only that the request is queued.
	p.lfu.Set(e.key.hash(), e, e.cost)
	p.lfu.Wait()
	_, admitted = p.lfu.GetTTL(e.key.hash()) // unlike Get, counts no access
	victims, p.victims = p.victims, nil
	return admitted, victims
}

func (p *policy) remove(key Key) { p.lfu.Del(key.hash()) }

func (p *policy) close() { p.lfu.Close() }
