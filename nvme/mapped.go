package nvme

import (
	"errors"
	"runtime/debug"

	"golang.org/x/sys/unix"
)

const (
	// mappedPiece bounds one copy, which the garbage collector cannot interrupt.
	mappedPiece = 2 << 20
	// faultAround is how much the kernel maps for one page fault.
	faultAround = 64 << 10
)

// readMapped copies s from the mapping, and reports whether every page was there.
func (f *File) readMapped(s Span) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		r := recover()
		if _, fault := r.(interface{ Addr() uintptr }); r != nil && !fault {
			panic(r)
		}
	}()
	if !s.strided() || s.Stride <= nearby {
		return f.copyPieces(s)
	}
	for len(s.Dst) > 0 {
		var run Span
		run, s = s.cut(s.Run)
		if !f.copyPieces(run) {
			return false
		}
	}
	return true
}

func (f *File) copyPieces(s Span) bool {
	for len(s.Dst) > 0 {
		var piece Span
		piece, s = s.cut(mappedPiece)
		e := piece.extent()
		if e.len() > faultAround {
			// One call in place of many faults. Linux before 5.14 says EINVAL.
			err := f.sys.populate(f.mapping[e.aligned(pageSize).start:e.end])
			if err != nil && !errors.Is(err, unix.EINVAL) {
				return false
			}
		}
		piece.gather(f.mapping[e.start:e.end])
	}
	return true
}
