package nvme

import (
	"errors"
	"runtime"
	"runtime/debug"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

const (
	// mappedPiece bounds one copy, which the garbage collector cannot interrupt.
	mappedPiece = 2 << 20
	// acceptStep fits in a core's own cache.
	acceptStep = 512 << 10
	// faultAround is how much the kernel maps for one page fault.
	faultAround = 64 << 10
	// minLarge is the least copy whose way through the CPU's caches matters.
	minLarge = 256 << 10
	// copyingCores outrun PCIe 5 with pread.
	copyingCores = 16
)

// hasCoresToSpare reports whether the link would be slower than the kernel's own copies.
func hasCoresToSpare() bool { return cpu.X86.HasERMS && runtime.GOMAXPROCS(0) >= copyingCores }

// suitsMapping reports whether s, which is cached, is better copied from the mapping. That spares the cores,
// but pread builds no page tables, and leaves its bytes in the CPU's caches, where a device reads them a fifth faster.
func (l *load) suitsMapping(s Span) bool {
	return !l.spareCores || l.accept != nil || s.strided() || s.len() < minLarge
}

// readMapped copies s from the mapping, and reports whether every page was there.
func (l *load) readMapped(s Span) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		r := recover()
		if _, fault := r.(interface{ Addr() uintptr }); r != nil && !fault {
			panic(r)
		}
	}()
	if !s.strided() || s.Stride <= nearby {
		return l.copyPieces(s)
	}
	for len(s.Dst) > 0 {
		var run Span
		run, s = s.cut(s.Run)
		if !l.copyPieces(run) {
			return false
		}
	}
	return true
}

func (l *load) copyPieces(s Span) bool {
	for len(s.Dst) > 0 {
		var piece Span
		piece, s = s.cut(mappedPiece)
		e := piece.extent()
		if e.len() > faultAround {
			// One call in place of many faults. Linux before 5.14 says EINVAL.
			err := l.sys.populate(l.mapping[e.aligned(pageSize).start:e.end])
			if err != nil && !errors.Is(err, unix.EINVAL) {
				return false
			}
		}
		if l.accept == nil {
			piece.gather(l.mapping[e.start:e.end])
		} else if !l.copyAccepted(piece) {
			return false
		}
	}
	return true
}

// copyAccepted shows accept the source, which the copy has just brought into the
// core's cache. The destination has bypassed that, and would be read from memory again.
func (l *load) copyAccepted(s Span) bool {
	for len(s.Dst) > 0 {
		var step Span
		step, s = s.cut(acceptStep)
		src := l.mapping[step.Off:][:step.len()]
		if copyBytes(step.Dst, src); !l.accept(src, step.Off) {
			return false
		}
	}
	return true
}
