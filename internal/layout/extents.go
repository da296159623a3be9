package layout

import (
	"sort"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/nvme"
)

// Extents say which bytes of which files make up a stretch of memory. They are
// in order, and may leave gaps for alignment.
type Extents []Extent

// Extent is a region's bytes from skip on, taken as if its rows were joined.
type Extent struct {
	file     int
	region   checkpoint.Region
	skip     int64
	at, size int64
}

// Len returns where the last extent ends.
func (es Extents) Len() int64 {
	if len(es) == 0 {
		return 0
	}
	return es[len(es)-1].at + es[len(es)-1].size
}

// Bytes returns the size without the gaps.
func (es Extents) Bytes() (n int64) {
	for i := range es {
		n += es[i].size
	}
	return n
}

// Append adds a region at the next aligned offset, and returns that too.
func (es Extents) Append(file int, r checkpoint.Region) (Extents, int64) {
	at := roundUp(es.Len(), Alignment)
	if n := len(es) - 1; n >= 0 && at == es.Len() && r.Rows == 1 {
		if last := &es[n]; last.file == file && last.region.Rows == 1 && last.region.Offset+last.size == r.Offset {
			last.region.Run += r.Run
			last.size += r.Run
			return es, at
		}
	}
	return append(es, Extent{file: file, region: r, at: at, size: r.Run * r.Rows}), at
}

// Ranges returns the extents as a packed image takes them.
func (es Extents) Ranges() []pack.Range {
	ranges := make([]pack.Range, len(es))
	for i, e := range es {
		ranges[i] = pack.Range{File: e.file, Region: e.region, Skip: e.skip, Len: e.size, Dst: uint64(e.at)}
	}
	return ranges
}

// cut returns the extents of [from, to), counted from there.
func (es Extents) cut(from, to int64) Extents {
	first := sort.Search(len(es), func(i int) bool { return es[i].at+es[i].size > from })
	end := sort.Search(len(es), func(i int) bool { return es[i].at >= to })
	part := make(Extents, 0, end-first)
	for _, e := range es[first:end] {
		start, stop := max(e.at, from), min(e.at+e.size, to)
		part = append(part, Extent{e.file, e.region, e.skip + start - e.at, start - from, stop - start})
	}
	return part
}

// File is where weights are read from.
type File interface {
	Read(spans ...nvme.Span) error
}

// Reader reads extents from their files.
type Reader struct {
	Extents
	Files []File
}

// Read fills dst with the stretch's bytes from off on, leaving the gaps as they are.
func (r Reader) Read(dst []byte, off int64) error {
	var spans []nvme.Span
	part := r.cut(off, off+int64(len(dst)))
	for i, e := range part {
		spans = e.appendSpans(spans, dst[e.at:e.at+e.size])
		if i+1 == len(part) || part[i+1].file != e.file {
			if err := r.Files[e.file].Read(spans...); err != nil {
				return err
			}
			spans = spans[:0]
		}
	}
	return nil
}

// appendSpans adds what is left of a row, the whole rows, and the start of one more.
func (e *Extent) appendSpans(spans []nvme.Span, dst []byte) []nvme.Span {
	r := e.region
	for at := e.skip; len(dst) > 0; {
		row, column := at/r.Run, at%r.Run
		span := nvme.Span{Dst: dst[:min(int64(len(dst)), r.Run-column)], Off: r.Offset + row*r.Stride + column}
		if rows := int64(len(dst)) / r.Run; column == 0 && rows > 1 {
			span.Dst, span.Run, span.Stride = dst[:rows*r.Run], r.Run, r.Stride
		}
		spans, dst, at = append(spans, span), dst[len(span.Dst):], at+int64(len(span.Dst))
	}
	return spans
}
