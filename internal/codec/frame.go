package codec

import (
	"encoding/binary"
	"errors"
)

const (
	// FrameSize is the most raw bytes that a frame holds.
	FrameSize = 16 << 10
	// Alignment divides the size of a frame, and its offset in a parcel.
	Alignment = 16

	maxElements      = FrameSize / 2 // of a strip
	maxFractionBytes = FrameSize / 4 * 3

	levels        = 3
	codesPerLevel = 3 // that name an exponent
	passOn        = 3 // the code that leaves an element to the next level
	codesPerWord  = 16
	wordSize      = 4
	countBits     = 14
	headerSize    = 16
)

var le = binary.LittleEndian

// header starts a strip. After it come the signs and mantissas, each level's codes, and the exponents
// that no level names. A frame is one strip, or two if it has more elements than one holds.
type header struct {
	exponents [levels][codesPerLevel]byte
	counts    [levels + 1]int // of the elements that reach each level, and that pass the last
}

// offsets returns where each level's codes start and then the raw exponents, and the strip's size.
func (h *header) offsets(d DType) (starts [levels + 1]int, size int) {
	starts[0] = headerSize + d.fractionBytes(h.counts[0])
	for level := range levels {
		starts[level+1] = starts[level] + roundUp(h.counts[level], codesPerWord)/codesPerWord*wordSize
	}
	return starts, roundUp(starts[levels]+d.unnamedBytes(h.counts[levels]), Alignment)
}

func (h *header) put(strip []byte) {
	var counts uint64
	for i, n := range h.counts {
		counts |= uint64(n) << (countBits * i)
	}
	le.PutUint64(strip[8:], counts<<8)
	for level := range levels {
		copy(strip[level*codesPerLevel:], h.exponents[level][:])
	}
}

var errCutShort = errors.New("its data runs past the parcel's end")

// parseHeader reads the header of the strip that data starts with, and checks that all of the strip is there.
func parseHeader(data []byte, d DType) (h header, err error) {
	if len(data) < headerSize {
		return h, errCutShort
	}
	for level := range levels {
		copy(h.exponents[level][:], data[level*codesPerLevel:])
	}
	counts, most := le.Uint64(data[8:])>>8, d.stripSize()/d.Width()
	for i := range h.counts {
		h.counts[i] = int(counts >> (countBits * i) & (1<<countBits - 1))
		if h.counts[i] > most {
			return h, errors.New("its frame's counts are impossible")
		}
		most = h.counts[i]
	}
	if _, size := h.offsets(d); size > len(data) {
		return h, errCutShort
	}
	return h, nil
}

// plane holds a byte for each element of a strip, with room for a wide access at the last one.
type plane [maxElements + 8]byte

// wrap leaves an element's index as it is, and spares the bounds check on a plane.
func wrap(i int) int { return i & (maxElements - 1) }

// roundUp takes a power of two as its unit.
func roundUp(n, unit int) int { return (n + unit - 1) &^ (unit - 1) }
