// Package pipeline moves bytes: from files to host memory, through pinned
// staging chunks to a device, from pinned memory straight to a device, and back.
// Work is cut into chunks whose stages overlap, and demand overtakes prefetch
// from one chunk to the next. What to move, and where, is decided elsewhere.
package pipeline

import (
	"errors"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

const (
	// maxRead is one read. Smaller ones cost more calls; larger ones leave cores idle at a job's end.
	maxRead = 4 << 20
	// readers is how many reads run at once: enough to fill a disk's queue, and
	// to outrun the link when they come from the page cache.
	readers = 16
	// maxChunk is one staging buffer and one copy. Driver calls do not run in
	// parallel, and those of 2 MiB chunks held a first load to half the link.
	maxChunk = 16 << 20
	// maxRing is the most staging memory worth having.
	maxRing = 128 << 20
)

// maxChunks bounds the ring when chunks are small, since each has to be pinned.
const maxChunks = 32

const minChunk = 4 << 10

// Source is a stretch of bytes to move.
type Source interface {
	Len() int64
	// Read fills dst with the bytes from off on. It is called concurrently.
	Read(dst []byte, off int64) error
}

// Memory is a Source that is already in host memory.
type Memory []byte

// Len implements Source.
func (m Memory) Len() int64 { return int64(len(m)) }

func (m Memory) Read(dst []byte, off int64) error {
	copy(dst, m[off:])
	return nil
}

// Target says where Len bytes of a source, from Off on, are to go: to Host if it is set, else to Device.
type Target struct {
	Off, Len int64
	Device   vram.Ptr
	Host     []byte
}

// Pipeline is shared by all of one device's consumers.
type Pipeline struct {
	*staging
	dev      vram.Device
	counters *stats.Counters

	staged    lazyStream   // never waits for another stream, so the ring always drains
	unpacker  *unpacker    // nil unless enabled
	consumers atomic.Int64 // lanes with a stream
	inFlight  sync.WaitGroup
}

// staging is what the pipelines of a store's devices have between them.
type staging struct {
	ram    *ramcache.Cache // nil if the device's memory is the host's
	budget *stats.Memory   // of RAM

	moving  sync.RWMutex // read-locked by whatever has chosen a chunk size
	reading gate
	ring    gate // in bytes
	pace    pace
}

// New returns a pipeline that takes its staging memory from ram.
func New(dev vram.Device, ram *ramcache.Cache, c *stats.Counters) *Pipeline {
	shared := &staging{ram: ram, budget: &c.RAM, reading: gate{capacity: readers}, ring: gate{capacity: maxRing}}
	return &Pipeline{staging: shared, dev: dev, counters: c}
}

// Beside returns a pipeline to another device, which shares p's readers and its ring.
func (p *Pipeline) Beside(dev vram.Device, c *stats.Counters) *Pipeline {
	return &Pipeline{staging: p.staging, dev: dev, counters: c}
}

// ChunkFor returns the size of a staging chunk under a RAM budget. That much must always be left to the pipeline.
func ChunkFor(budget int64) int64 {
	return 1 << (bits.Len64(uint64(min(max(budget/64, minChunk), maxChunk))) - 1)
}

// RingFor returns the size of a staging ring that is offered n bytes of a RAM budget.
func RingFor(n, budget int64) int64 {
	chunk := ChunkFor(budget)
	return min(max(n, 2*chunk), maxChunks*chunk, maxRing) / chunk * chunk
}

// SetRing lets staging use n bytes, a size from [RingFor].
func (p *Pipeline) SetRing(n int64) { p.ring.resize(n) }

// Paused runs do while nothing is being staged, so that it may change the RAM budget.
func (p *Pipeline) Paused(do func()) {
	p.moving.Lock()
	defer p.moving.Unlock()
	do()
}

// Close waits for the copies in flight.
func (p *Pipeline) Close() error {
	p.inFlight.Wait()
	if p.unpacker != nil {
		return errors.Join(p.staged.close(), p.unpacker.close())
	}
	return p.staged.close()
}

// lazyStream is a stream that is made when it is first needed.
type lazyStream struct {
	mu     sync.Mutex
	stream *vram.Stream
}

func (l *lazyStream) get(p *Pipeline) (_ *vram.Stream, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stream == nil {
		l.stream, err = vram.NewStream(p.dev, p.counters)
	}
	return l.stream, err
}

func (l *lazyStream) has(f *vram.Fence) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return f.On(l.stream)
}

func (l *lazyStream) close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stream == nil {
		return nil
	}
	return l.stream.Close()
}
