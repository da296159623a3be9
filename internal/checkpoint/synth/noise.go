package synth

import "encoding/binary"

// golden is 2^64 divided by the golden ratio, the step of SplitMix64.
const golden = 0x9e3779b97f4a7c15

// Noise returns a fill function for Write that gives pseudo-random bytes. Each
// byte depends only on the seed, the tensor and its offset, so any range can be
// computed again later.
func Noise(seed uint64) func(t int, off int64, dst []byte) {
	return func(t int, off int64, dst []byte) {
		spill(dst, mix(mix(seed+golden)+uint64(t))+uint64(off/8)*golden, off%8)
	}
}

// spill fills dst with the words from state on, less their first skip bytes.
// The race detector would check each byte, which takes most of a test's time.
//
//go:norace
func spill(dst []byte, state uint64, skip int64) {
	for ; len(dst) > 0; skip, state = 0, state+golden {
		if skip == 0 && len(dst) >= 8 {
			binary.LittleEndian.PutUint64(dst, mix(state))
			dst = dst[8:]
			continue
		}
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], mix(state))
		dst = dst[copy(dst, word[skip:]):]
	}
}

// mix is the output function of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
