package codec

// DType is a type of weight that frames hold. The numbers are those of a parcel's table, and of decode.cu.
type DType uint8

// The dtypes, named as in safetensors.
const (
	BF16 DType = iota
	F8E4M3
	F16
	F32
)

var dtypes = [...]struct {
	name         string
	width        int // of an element, in bytes
	fractionBits int // its sign and mantissa
	group        int // a strip has room for the fractions of a multiple of so many elements
}{
	BF16:   {"BF16", 2, 8, 16},
	F8E4M3: {"F8_E4M3", 1, 4, 32},
	F16:    {"F16", 2, 11, 32},
	F32:    {"F32", 4, 24, 32},
}

func (d DType) String() string { return dtypes[d].name }

// Width returns the size of an element.
func (d DType) Width() int { return dtypes[d].width }

// stripSize returns the most raw bytes that a strip holds.
func (d DType) stripSize() int { return min(FrameSize, maxElements*d.Width()) }

// padded returns n elements, rounded up to whole groups.
func (d DType) padded(n int) int { return roundUp(n, dtypes[d].group) }

func (d DType) fractionBytes(n int) int { return d.padded(n) * dtypes[d].fractionBits / 8 }

// unnamedBytes returns the size of n exponents that no level names. Each is a byte, or half of one for F8E4M3.
func (d DType) unnamedBytes(n int) int {
	if d == F8E4M3 {
		return (n + 1) / 2
	}
	return n
}

// putUnnamed takes a dst that is zero.
func (d DType) putUnnamed(dst, exponents []byte) {
	if d != F8E4M3 {
		copy(dst, exponents)
		return
	}
	for i, e := range exponents {
		dst[i/2] |= e << (i % 2 * 4)
	}
}

func (d DType) getUnnamed(exponents, src []byte) {
	if d != F8E4M3 {
		copy(exponents, src)
		return
	}
	for i := range exponents {
		exponents[i] = src[i/2] >> (i % 2 * 4) & 15
	}
}
