package nvme

import (
	"runtime"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	cacheLine = 64
	// streamStep is what one turn of streamBytes copies.
	streamStep = 16 << 10
	// minLarge is the least copy whose way through the caches matters.
	minLarge = 256 << 10
)

// streamBytes copies n bytes, a positive multiple of streamStep, past the caches to a dst aligned to a cache line.
//
//go:noescape
func streamBytes(dst, src *byte, n int)

// moveBytes copies n bytes into the caches, which Go's copy does not do for large ones.
//
//go:noescape
func moveBytes(dst, src *byte, n int)

// copyBytes is the copy that every cached byte goes through. It must be Go or
// Go assembly: a fault in C cannot be recovered.
func copyBytes(dst, src []byte) {
	n := min(len(dst), len(src))
	switch {
	case n < minLarge || !cpu.X86.HasAVX2:
		copy(dst, src)
	case hasCoresToSpare() && caches.worthUsing(n):
		began := time.Now()
		moveBytes(&dst[0], &src[0], n)
		caches.observe(n, time.Since(began))
	default:
		copyPastCaches(dst[:n], src)
	}
}

func copyPastCaches(dst, src []byte) {
	head := int(-uintptr(unsafe.Pointer(&dst[0])) % cacheLine)
	end := len(dst) - (len(dst)-head)%streamStep
	copy(dst[:head], src)
	streamBytes(&dst[head], &src[head], end-head)
	copy(dst[end:], src[end:])
}

var hasCoresToSpare = sync.OnceValue(func() bool { return cpu.X86.HasERMS && runtime.GOMAXPROCS(0) >= copyingCores })

// caches is the process's, as the hardware is.
var caches cacheJudge
