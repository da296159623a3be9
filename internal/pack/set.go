package pack

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/nvme"
)

// ErrLost is returned by [Image.Read] when a segment is damaged or unreadable.
// The Set then counts it missing. The model's own files are unharmed.
var ErrLost = errors.New("packed weights were lost")

// File is a file of a model.
type File interface {
	Read(spans ...nvme.Span) error
	// Version changes when the file's bytes do.
	Version() string
}

// Set is the packed form of a model, as far as it exists. It is safe for concurrent use.
type Set struct {
	cache    *nvme.Cache
	files    []File
	segments []*segment
	runs     [][]*run         // for each file, in order
	bytes    map[string]int64 // of all tensors, by dtype

	generation atomic.Uint64
	mu         sync.Mutex // orders a segment's coming against Close
	closed     bool
}

// Open opens the segments that the cache has of tensors, which must not overlap.
// One that cannot be opened, for whatever reason, is missing. The Set must be closed, and the files outlive it.
func Open(ctx context.Context, cache *nvme.Cache, tensors []checkpoint.Tensor, files []File) *Set {
	return open(ctx, cache, tensors, files, segmentSize)
}

func open(ctx context.Context, cache *nvme.Cache, tensors []checkpoint.Tensor, files []File, segmentSize int64) *Set {
	s := &Set{
		cache:    cache,
		files:    files,
		segments: cutSegments(tensors, files, segmentSize),
		runs:     make([][]*run, len(files)),
		bytes:    make(map[string]int64),
	}
	for _, t := range tensors {
		s.bytes[t.DType] += t.Bytes
	}
	for _, seg := range s.segments {
		s.runs[seg.file] = append(s.runs[seg.file], seg.runs...)
	}
	for _, runs := range s.runs {
		slices.SortFunc(runs, func(a, b *run) int { return cmp.Compare(a.off, b.off) })
	}
	s.findAll(ctx, s.segments)
	return s
}

func (s *Set) findAll(ctx context.Context, segments []*segment) {
	var finders errgroup.Group
	finders.SetLimit(8)
	for _, seg := range segments {
		finders.Go(func() error {
			s.find(ctx, seg)
			return nil
		})
	}
	_ = finders.Wait() // none fails
}

// find reports whether the Set has seg, after looking in the cache if need be.
func (s *Set) find(ctx context.Context, seg *segment) bool {
	if seg.held.Load() != nil {
		return true
	}
	h, err := seg.open(ctx, s.cache)
	return err == nil && s.keep(seg, h) == nil
}

// keep takes over h.
func (s *Set) keep(seg *segment, h *held) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errors.Join(os.ErrClosed, h.Close())
	}
	if !seg.held.CompareAndSwap(nil, h) {
		return h.Close()
	}
	s.generation.Add(1)
	return nil
}

// drop counts seg missing, unless h has been dropped already.
func (s *Set) drop(seg *segment, h *held) error {
	if h == nil || !seg.held.CompareAndSwap(h, nil) {
		return nil
	}
	s.generation.Add(1)
	return h.Close()
}

func (s *Set) missing() []*segment {
	return slices.DeleteFunc(slices.Clone(s.segments), func(seg *segment) bool { return seg.held.Load() != nil })
}

// Complete reports whether there is nothing left to pack.
func (s *Set) Complete() bool { return len(s.missing()) == 0 }

// Generation changes whenever a segment comes or goes.
func (s *Set) Generation() uint64 { return s.generation.Load() }

// Close lets the segments be evicted. Images fail with [ErrLost] from then on.
func (s *Set) Close() (err error) {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	for _, seg := range s.segments {
		err = errors.Join(err, s.drop(seg, seg.held.Load()))
	}
	return err
}
