package layout

import "github.com/tierstore/tierstore/nvme"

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
