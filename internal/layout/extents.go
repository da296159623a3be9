package layout

import (
	"encoding/binary"
	"sort"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/pack"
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

// AppendIdentity appends all that decides the extents' bytes, given each file's version.
func (es Extents) AppendIdentity(dst []byte, versions []string) []byte {
	for _, e := range es {
		dst = append(binary.AppendUvarint(dst, uint64(len(versions[e.file]))), versions[e.file]...)
		for _, n := range []int64{e.region.Offset, e.region.Run, e.region.Stride, e.region.Rows, e.skip, e.at, e.size} {
			dst = binary.AppendVarint(dst, n)
		}
	}
	return dst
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
