package pack

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/nvme"
)

const (
	kind = "packed"

	// segmentSize is the most raw bytes in a segment.
	segmentSize = 256 << 20
	// minTensor is the least that is worth a frame.
	minTensor = 4 << 10
	// indexWidth is what the index spends on a frame: its stored size.
	indexWidth = 2
)

var le = binary.LittleEndian

// packedAs reports whether t is packed, and as what.
func packedAs(t checkpoint.Tensor) (_ codec.DType, ok bool) {
	for _, d := range codec.Packed.DTypes {
		if d.String() == t.DType {
			return d, t.Bytes >= minTensor
		}
	}
	return 0, false
}

// A segment is the runs of one file and dtype that share a cache entry.
type segment struct {
	file   int
	dtype  codec.DType
	key    string
	runs   []*run
	frames int
	bytes  int64
	held   atomic.Pointer[held] // nil while the segment is missing
}

// A run is a tensor, or what a segment has of one. It starts where one of the tensor's frames does.
type run struct {
	segment    *segment
	off, bytes int64 // in the file
	first      int   // of the segment's frames
}

func (r *run) end() int64  { return r.off + r.bytes }
func (r *run) frames() int { return int(ceilDiv(r.bytes, codec.FrameSize)) }

// frameLen returns the raw size of the run's frame i.
func (r *run) frameLen(i int) int64 { return min(codec.FrameSize, r.bytes-int64(i)*codec.FrameSize) }

// cutSegments divides the packable tensors among segments of at most limit bytes, a multiple of a frame.
func cutSegments(tensors []checkpoint.Tensor, files []File, limit int64) (segments []*segment) {
	tensors = slices.SortedFunc(slices.Values(tensors), func(a, b checkpoint.Tensor) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Offset, b.Offset))
	})
	filling := map[codec.DType]*segment{}
	for _, t := range tensors {
		dtype, ok := packedAs(t)
		if !ok {
			continue
		}
		seg := filling[dtype]
		for off, end := t.Offset, t.Offset+t.Bytes; off < end; {
			if seg == nil || seg.file != t.File || limit-seg.bytes < codec.FrameSize {
				seg = &segment{file: t.File, dtype: dtype}
				segments, filling[dtype] = append(segments, seg), seg
			}
			r := &run{seg, off, min(end-off, (limit-seg.bytes)&^(codec.FrameSize-1)), seg.frames}
			seg.runs, seg.frames, seg.bytes = append(seg.runs, r), seg.frames+r.frames(), seg.bytes+r.bytes
			off = r.end()
		}
	}
	for _, seg := range segments {
		seg.key = seg.keyFor(files[seg.file].Version())
	}
	return segments
}

// keyFor gives BF16 the keys of format version 1, whose segments are the same. Releases
// that know no other dtype thus share those, and never ask for the rest.
func (s *segment) keyFor(version string) string {
	var ranges []byte
	for _, r := range s.runs {
		ranges = le.AppendUint64(le.AppendUint64(ranges, uint64(r.off)), uint64(r.bytes))
	}
	format := "v1"
	if s.dtype != codec.BF16 {
		format = "v2/" + s.dtype.String()
	}
	return fmt.Sprintf("%s/%s/%d/%016x", format, version, s.runs[0].off, xxh3.Hash(ranges))
}

func (s *segment) indexSize() int64 { return int64(s.frames) * indexWidth }

// held is a segment's open entry.
type held struct {
	*nvme.Entry
	starts []uint32 // of each frame in the entry, and then of the index
}

func (s *segment) open(ctx context.Context, cache *nvme.Cache) (*held, error) {
	entry, err := cache.Open(ctx, kind, s.key)
	if err != nil {
		return nil, err
	}
	return s.hold(entry)
}

// hold reads and checks the entry's index. If it fails, it closes the entry.
func (s *segment) hold(entry *nvme.Entry) (*held, error) {
	index := make([]byte, s.indexSize())
	data := entry.Size() - s.indexSize()
	_, err := entry.ReadAt(index, data)
	if err == nil {
		if starts, ok := s.parseIndex(index, data); ok {
			return &held{entry, starts}, nil
		}
		err = fmt.Errorf("the index of %s does not fit its frames", entry.Name())
	}
	return nil, errors.Join(err, entry.Close())
}

// parseIndex accepts the sizes that the encoder can give, if they add up to data.
func (s *segment) parseIndex(index []byte, data int64) (starts []uint32, ok bool) {
	starts = make([]uint32, 1, s.frames+1)
	var at int64
	for _, r := range s.runs {
		for i := range r.frames() {
			stored, raw := int64(le.Uint16(index[(r.first+i)*indexWidth:])), r.frameLen(i)
			if stored != raw && (stored > raw || stored <= raw/2 || stored%codec.Alignment != 0) {
				return nil, false
			}
			at += stored
			starts = append(starts, uint32(at))
		}
	}
	return starts, at == data
}

func ceilDiv(n, unit int64) int64 { return (n + unit - 1) / unit }
func roundUp(n, unit int64) int64 { return ceilDiv(n, unit) * unit }
