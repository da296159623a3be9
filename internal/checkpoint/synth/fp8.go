package synth

import (
	"encoding/binary"
	"fmt"
	"math"
)

// FP8Deviation is that of F8_E4M3 weights in a block of 128 by 128, whose largest is scaled to 448. Gaussian
// weights would have 110, but trained ones have outliers.
const FP8Deviation = 90

// Narrow returns the bits of the float nearest to x, in a format with so many bits of exponent and mantissa.
// x must be within its range.
func Narrow(x float64, exponentBits, mantissaBits int) uint32 {
	bias := 1<<(exponentBits-1) - 1
	exponent := max(math.Ilogb(x), 1-bias)
	// The leading one adds one to the exponent's field, as does a mantissa that rounds up.
	bits := uint32(exponent+bias-1)<<mantissaBits + uint32(math.RoundToEven(math.Ldexp(math.Abs(x), mantissaBits-exponent)))
	if math.Signbit(x) {
		bits |= 1 << (exponentBits + mantissaBits)
	}
	return bits
}

// WriteFP8 writes a safetensors file of about so many bytes, in 16 layers of Gaussian block-scaled F8_E4M3 weights.
func WriteFP8(path string, bytes int64) error {
	const layers, matrices, block, columns = 16, 4, 128, 4096
	rows := max(bytes/(layers*matrices*columns*block), 1) * block
	var tensors []Tensor
	for i := range layers * matrices {
		name := fmt.Sprintf("model.layers.%d.proj_%c.weight", i/matrices, 'a'+i%matrices)
		tensors = append(tensors,
			Tensor{name, "F8_E4M3", []int64{rows, columns}},
			Tensor{name + "_scale_inv", "F32", []int64{rows / block, columns / block}})
	}
	var quantiles [1 << 16]byte
	for i := range quantiles {
		quantiles[i] = byte(Narrow(FP8Deviation*normalQuantile(i), 4, 3))
	}
	noise := Noise(1)
	return Write(path, tensors, func(t int, off int64, dst []byte) {
		if tensors[t].DType == "F32" {
			for ; len(dst) > 0; dst = dst[4:] {
				binary.LittleEndian.PutUint32(dst, math.Float32bits(0.02/FP8Deviation))
			}
			return
		}
		noise(t, off, dst)
		var index uint16 // of the last two random bytes
		for i, b := range dst {
			index = index>>8 | uint16(b)<<8
			dst[i] = quantiles[index]
		}
	})
}
