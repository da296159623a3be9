package nvme

import "fmt"

// Span is a part of a file and the memory that receives it.
//
// If Run is 0, Dst is filled from the bytes at Off. Otherwise Dst takes
// len(Dst)/Run runs of Run bytes, the first at Off and each Stride after the
// one before: a slice of a matrix's columns.
type Span struct {
	Dst              []byte
	Off, Run, Stride int64
}

func (s Span) len() int64 { return int64(len(s.Dst)) }

// strided reports whether s has gaps.
func (s Span) strided() bool { return s.Run != 0 && s.Run < s.len() && s.Stride != s.Run }

// extent returns the part of the file that encloses s.
func (s Span) extent() extent {
	if !s.strided() {
		return extent{s.Off, s.Off + s.len()}
	}
	return extent{s.Off, s.Off + (s.len()/s.Run-1)*s.Stride + s.Run}
}

// cut splits off the front of s that a window of the file encloses. The window
// is no shorter than a run.
func (s Span) cut(window int64) (front, rest Span) {
	n, skip := window, window
	if s.strided() {
		runs := 1 + (window-s.Run)/s.Stride
		n, skip = runs*s.Run, runs*s.Stride
	} else {
		s.Run = 0
	}
	n = min(n, s.len())
	return Span{s.Dst[:n], s.Off, s.Run, s.Stride}, Span{s.Dst[n:], s.Off + skip, s.Run, s.Stride}
}

// gather fills s.Dst from src, which holds s.extent().
func (s Span) gather(src []byte) {
	if !s.strided() {
		copyBytes(s.Dst, src)
		return
	}
	for to, from := int64(0), int64(0); to < s.len(); to, from = to+s.Run, from+s.Stride {
		copyBytes(s.Dst[to:to+s.Run], src[from:from+s.Run])
	}
}

// Validate checks, without overflow, that s lies in a file of the given size.
func (s Span) Validate(size int64) error {
	if s.Run < 0 || s.Run > 0 && s.len()%s.Run != 0 {
		return fmt.Errorf("%d bytes are not a whole number of runs of %d", s.len(), s.Run)
	}
	if s.Off < 0 || s.Off > size-s.len() {
		return fmt.Errorf("%d bytes at offset %d lie outside the file's %d bytes", s.len(), s.Off, size)
	}
	if !s.strided() {
		return nil
	}
	if s.Stride < s.Run {
		return fmt.Errorf("runs of %d bytes overlap at a stride of %d", s.Run, s.Stride)
	}
	if runs := s.len() / s.Run; s.Stride > (size-s.Off-s.Run)/(runs-1) {
		return fmt.Errorf("%d runs, %d bytes apart from offset %d, end outside the file's %d bytes",
			runs, s.Stride, s.Off, size)
	}
	return nil
}

// nearby is the widest gap that costs less to read through than to skip.
const nearby = 64 << 10

// extent is the bytes of a file from start up to end.
type extent struct{ start, end int64 }

func (e extent) len() int64 { return e.end - e.start }

// join returns the extent that encloses e and o, if they lie near each other.
func (e extent) join(o extent) (extent, bool) {
	if o.start > e.end+nearby || e.start > o.end+nearby {
		return e, false
	}
	return extent{min(e.start, o.start), max(e.end, o.end)}, true
}

// aligned moves e's start down to a multiple of unit, a power of two.
func (e extent) aligned(unit int64) extent { return extent{e.start &^ (unit - 1), e.end} }

// neighbours returns how many of the leading spans lie together, and where.
func neighbours(spans []Span) (int, extent) {
	all := spans[0].extent()
	for i, s := range spans[1:] {
		var near bool
		if all, near = all.join(s.extent()); !near {
			return i + 1, all
		}
	}
	return len(spans), all
}
