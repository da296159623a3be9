package pipeline

import (
	"sync/atomic"
	"time"
)

// Raw bytes from the page cache reach the device fastest if it finds them still in the CPU's
// caches: in small reads, and in little of the ring. A disk needs many bytes asked for at once.
const (
	rawChunk             = 8 << 20
	quickRead, quickRing = 1 << 20, 64 << 20
	// One reader of the page cache is faster than this, and one of sixteen on a disk is not.
	quickBytesPerNanosecond = 1
)

// pace tells the two apart by the latest read.
type pace struct{ quick atomic.Bool }

func (p *pace) observe(bytes int64, took time.Duration) {
	if bytes >= quickRead {
		p.quick.Store(bytes >= quickBytesPerNanosecond*took.Nanoseconds())
	}
}

// steps returns the size of a read into a raw chunk, and what that chunk counts for in a ring of the given size.
func (p *pace) steps(chunk, ring int64) (read, share int64) {
	if !p.quick.Load() {
		return maxRead, chunk
	}
	return quickRead, chunk * max(ring, quickRing) / quickRing
}
