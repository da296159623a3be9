package nvme

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	cacheLine = 64
	// streamStep is what one turn of streamBytes copies.
	streamStep = 16 << 10
)

// streamBytes copies n bytes, a positive multiple of streamStep, past the caches to a dst aligned to a cache line.
//
//go:noescape
func streamBytes(dst, src *byte, n int)

// copyBytes is the copy that every mapped byte goes through. It must be Go or
// Go assembly: a fault in C cannot be recovered.
func copyBytes(dst, src []byte) {
	n := min(len(dst), len(src))
	if n < minLarge || !cpu.X86.HasAVX2 {
		copy(dst, src)
		return
	}
	head := int(-uintptr(unsafe.Pointer(&dst[0])) % cacheLine)
	end := n - (n-head)%streamStep
	copy(dst[:head], src)
	streamBytes(&dst[head], &src[head], end-head)
	copy(dst[end:], src[end:])
}
