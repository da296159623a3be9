// Package pipeline moves bytes: from files to host memory, through pinned
// staging chunks to a device, from pinned memory straight to a device, and back.
// Work is cut into chunks whose stages overlap, and demand overtakes prefetch
// from one chunk to the next. What to move, and where, is decided elsewhere.
package pipeline

import (
	"context"
	"math/bits"
	"sort"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

var (
	// maxChunk is the smallest size at which copies run near the link's speed.
	maxChunk int64 = 2 << 20
	// readers is how many chunks are read at once: enough to fill a disk's
	// queue, and to outrun the link when they come from the page cache.
	readers int64 = 16
	// ringChunks bounds the staging chunks being filled or copied.
	ringChunks int64 = 40
)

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

// Pipeline is shared by all of a store's consumers.
type Pipeline struct {
	dev      vram.Device
	ram      *ramcache.Cache // nil if the device's memory is the host's
	counters *stats.Counters

	moving   sync.RWMutex // read-locked by whatever has chosen a chunk size
	turns    atomic.Uint64
	reading  gate
	ring     *semaphore.Weighted
	staged   lazyStream // never waits for another stream, so the ring always drains
	inFlight sync.WaitGroup
}

// New returns a pipeline that takes its staging memory from ram.
func New(dev vram.Device, ram *ramcache.Cache, c *stats.Counters) *Pipeline {
	return &Pipeline{dev: dev, ram: ram, counters: c, reading: gate{capacity: readers}, ring: semaphore.NewWeighted(ringChunks)}
}

// ChunkFor returns the size of a staging chunk under a RAM budget. That much must always be left to the pipeline.
func ChunkFor(budget int64) int64 {
	return 1 << (bits.Len64(uint64(min(max(budget/64, minChunk), maxChunk))) - 1)
}

// RingFor returns the most staging memory that the pipeline can use under a RAM budget.
func RingFor(budget int64) int64 { return ringChunks * ChunkFor(budget) }

// Move copies from src to the targets, which are in order and all on the host
// or all on the device. It returns once every byte has been read and its copy
// is queued. Even with an error, the fence, if not nil, ends what was queued.
func (p *Pipeline) Move(ctx context.Context, turn *Turn, src Source, targets ...Target) (*vram.Fence, error) {
	job := move{Pipeline: p, src: src, targets: targets, chunk: maxChunk}
	staged := len(targets) > 0 && targets[0].Host == nil && p.ram != nil
	if staged {
		p.moving.RLock()
		defer p.moving.RUnlock()
		// Powers of two, so that chunks are found again on the free lists.
		job.chunk = min(ChunkFor(p.counters.RAM.Budget()), 1<<bits.Len64(uint64(max(src.Len(), minChunk)-1)))
	}
	chunks, ctx := errgroup.WithContext(ctx)
	for off := int64(0); off < src.Len(); off += job.chunk {
		ticket := p.reading.join(turn, 1)
		if err := ticket.wait(ctx); err != nil {
			ticket.leave()
			chunks.Go(func() error { return err })
			break
		}
		chunks.Go(func() error {
			defer ticket.leave()
			if staged {
				return job.stage(ctx, off)
			}
			return job.readInPlace(off)
		})
	}
	err := chunks.Wait()
	return job.last, err
}

type move struct {
	*Pipeline
	src     Source
	targets []Target
	chunk   int64

	mu   sync.Mutex // orders the uploads, so that last is the last
	last *vram.Fence
}

// within returns the parts of the targets that lie in the chunk at off.
func (m *move) within(off int64) (parts []Target) {
	first := sort.Search(len(m.targets), func(i int) bool { return m.targets[i].Off+m.targets[i].Len > off })
	for _, t := range m.targets[first:] {
		if t.Off >= off+m.chunk {
			break
		}
		skip := max(off-t.Off, 0)
		part := Target{Off: t.Off + skip, Len: min(t.Len, off+m.chunk-t.Off) - skip, Device: t.Device + vram.Ptr(skip)}
		if t.Host != nil {
			part.Host = t.Host[skip:][:part.Len]
		}
		parts = append(parts, part)
	}
	return parts
}

func (m *move) readInPlace(off int64) error {
	for _, t := range m.within(off) {
		if t.Host == nil {
			t.Host = t.Device.Host(t.Len)
		}
		if err := m.src.Read(t.Host, t.Off); err != nil {
			return err
		}
	}
	return nil
}

func (m *move) stage(ctx context.Context, off int64) error {
	chunk, err := m.takeChunk(ctx, m.chunk)
	if err != nil {
		return err
	}
	defer m.giveBack(chunk)
	if err := m.src.Read(chunk.mem[:min(m.chunk, m.src.Len()-off)], off); err != nil {
		return err
	}
	stream, err := m.staged.get(m.Pipeline)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.within(off) {
		end, err := stream.Upload(t.Device, chunk.mem[t.Off-off:][:t.Len])
		if err != nil {
			return err
		}
		m.last, chunk.busyUntil = end, end
	}
	return nil
}

// Paused runs do while nothing is being staged, so that it may change the RAM budget.
func (p *Pipeline) Paused(do func()) {
	p.moving.Lock()
	defer p.moving.Unlock()
	do()
}

// Close waits for the copies in flight.
func (p *Pipeline) Close() error {
	p.inFlight.Wait()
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

func (l *lazyStream) close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stream == nil {
		return nil
	}
	return l.stream.Close()
}
