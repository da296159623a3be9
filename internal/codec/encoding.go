package codec

// Encoding is a form in which weights are stored, held in RAM and sent over the link.
// There is one value of each, so pointers to them compare.
type Encoding struct {
	Name string
	// DTypes are those that it shrinks. Any other passes through it as it is.
	DTypes []DType
	// Append encodes a frame, as [AppendFrame] does.
	Append func(dst, raw []byte, d DType) (_ []byte, packed bool)
	// Decode decodes a parcel on the host, as [DecodeParcel] does.
	Decode func(parcel []byte, pieces int, dst func(off uint64, n int) []byte) error
	// Kernel is the CUDA source that does the same on a GPU.
	Kernel string
}

var (
	// Raw is the bytes as the checkpoint has them, which need no decoder.
	Raw = &Encoding{Name: "raw"}
	// Packed is the cascade of exponent codes.
	Packed = &Encoding{Name: "packed", DTypes: []DType{BF16, F8E4M3, F16, F32}, Append: AppendFrame, Decode: DecodeParcel, Kernel: CUDASource}
)
