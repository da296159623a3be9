// Package codec packs floating-point weights, losing no bit: BF16 to about two
// thirds of its size, and each other [DType] to about five sixths.
//
// A weight's sign and mantissa are as good as random, and stay as they are. Its
// exponent carries under 3 bits, and goes through a cascade of 2-bit codes.
// Codes of one width are what lets thousands of GPU threads decode at once.
//
// A frame is up to [FrameSize] bytes of one tensor, and decodes on its own. A
// parcel is what one copy carries and one launch decodes: a table of [Piece]
// values, and the data that they point to. [AppendFrame] encodes, and
// [DecodeParcel] and the kernel in [CUDASource] decode. docs/packing.md gives the formats.
//
// Neither decoder strays from its memory on bad input, but neither can tell
// that a weight is wrong: check a checksum first.
package codec
