package pack

import (
	"sort"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/nvme"
)

// Range is Len bytes of a region of a file, from Skip on with its rows joined,
// and where they are decoded to. It may span adjacent tensors of any dtypes.
type Range struct {
	File      int
	Region    checkpoint.Region
	Skip, Len int64
	Dst       uint64
}

// cut splits r after n bytes.
func (r Range) cut(n int64) (front, rest Range) {
	front, rest = r, r
	front.Len = n
	rest.Skip, rest.Len, rest.Dst = r.Skip+n, r.Len-n, r.Dst+uint64(n)
	return front, rest
}

func (r Range) strided() bool { return r.Region.Rows > 1 && r.Region.Stride != r.Region.Run }

// locate returns where r starts in its file, and how many of its bytes lie together there.
func (r Range) locate() (off, n int64) {
	if !r.strided() {
		return r.Region.Offset + r.Skip, r.Len
	}
	row, column := r.Skip/r.Region.Run, r.Skip%r.Region.Run
	return r.Region.Offset + row*r.Region.Stride + column, min(r.Len, r.Region.Run-column)
}

// A part is a range whose data lies together in a parcel: the frames that
// enclose it, if it has a run, or else its own bytes.
type part struct {
	Range
	run  *run
	held *held
}

// minRow is the shortest row of a slice that is taken from frames. A row brings
// the whole frames at both its ends, which eats up the gain on a shorter one.
const minRow = 4 * codec.FrameSize

// appendParts cuts r where runs begin and end. A part whose segment is missing has a run, but nothing held.
func (s *Set) appendParts(parts []part, r Range) []part {
	if r.Len > 0 && r.strided() && r.Region.Run < minRow {
		return append(parts, part{Range: r})
	}
	for runs := s.runs[r.File]; r.Len > 0; {
		off, n := r.locate()
		runs = runs[sort.Search(len(runs), func(i int) bool { return runs[i].end() > off }):]
		var p part
		switch {
		case len(runs) == 0:
		case off < runs[0].off:
			n = min(n, runs[0].off-off)
		default:
			p.run, n = runs[0], min(n, runs[0].end()-off)
			p.held = p.run.segment.held.Load()
		}
		p.Range, r = r.cut(n)
		parts = append(parts, p)
	}
	return parts
}

// origin returns the run's frame in which p starts, and how far into it. Plain bytes are cut as if into frames.
func (p part) origin() (frame int, skip int64) {
	if p.run == nil {
		return 0, 0
	}
	off, _ := p.locate()
	return int((off - p.run.off) / codec.FrameSize), (off - p.run.off) % codec.FrameSize
}

func (p part) pieces() int {
	_, skip := p.origin()
	return int(ceilDiv(skip+p.Len, codec.FrameSize))
}

// cut splits p after some of its pieces.
func (p part) cut(pieces int) (front, rest part) {
	_, skip := p.origin()
	front, rest = p, p
	front.Range, rest.Range = p.Range.cut(min(p.Len, int64(pieces)*codec.FrameSize-skip))
	return front, rest
}

// starts returns where each of p's frames starts in its segment, and where the last one ends.
func (p part) starts() []uint32 {
	frame, _ := p.origin()
	return p.held.starts[p.run.first+frame:][:p.pieces()+1]
}

// stored returns the size of p's data.
func (p part) stored() int64 {
	if p.run == nil {
		return p.Len
	}
	starts := p.starts()
	return int64(starts[len(starts)-1] - starts[0])
}

// padded returns the room that p's data takes in a parcel.
func (p part) padded() int64 { return roundUp(p.stored(), codec.Alignment) }

// cost returns what p adds to a parcel's size.
func (p part) cost() int64 { return int64(p.pieces())*codec.PieceSize + p.padded() }

// appendPieces adds p's pieces, given where its data lies in the parcel.
func (p part) appendPieces(pieces []codec.Piece, src int64) []codec.Piece {
	frame, skip := p.origin()
	for done := int64(0); done < p.Len; frame, skip = frame+1, 0 {
		n := min(codec.FrameSize-skip, p.Len-done)
		stored, plain, dtype := n, true, codec.BF16
		if p.run != nil {
			starts := p.held.starts[p.run.first+frame:]
			stored = int64(starts[1] - starts[0])
			plain, dtype = stored == p.run.frameLen(frame), p.run.segment.dtype
		}
		pieces = append(pieces, codec.Piece{
			Dst: p.Dst + uint64(done), Src: uint32(src), Skip: uint16(skip), Len: uint16(n), DType: dtype, Plain: plain,
		})
		src, done = src+stored, done+n
	}
	return pieces
}

// appendSpans adds the reads that fill dst with p's data from off on.
func (p part) appendSpans(spans []nvme.Span, dst []byte, off int64) []nvme.Span {
	if p.run != nil {
		return append(spans, nvme.Span{Dst: dst, Off: int64(p.starts()[0]) + off})
	}
	r := p.Range
	for r.Skip += off; len(dst) > 0; {
		r.Len = int64(len(dst))
		at, n := r.locate()
		span := nvme.Span{Off: at}
		if r.strided() && n == r.Region.Run { // all the whole rows at once
			span.Run, span.Stride, n = n, r.Region.Stride, r.Len/n*n
		}
		span.Dst = dst[:n]
		spans, dst, r.Skip = append(spans, span), dst[n:], r.Skip+n
	}
	return spans
}
