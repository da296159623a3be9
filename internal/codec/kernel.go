package codec

import _ "embed" // for CUDASource

// CUDASource is the GPU's decoder, for sm_50 and up. It includes no header.
//
//go:embed decode.cu
var CUDASource string

const (
	// KernelName names decode(unsigned char *base, const unsigned char *parcel). Its grid
	// must be one row of exactly one block a piece, and the parcel must lie at a multiple of [Alignment].
	KernelName = "decode"
	// KernelThreads is the size of its blocks.
	KernelThreads = 256
)
