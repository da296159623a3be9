// Package dtype knows how many bytes the element types of safetensors and GGUF take.
package dtype

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
)

// Type is an element type. Its elements are stored Block at a time, in Bytes
// bytes: a quantisation block, or the shortest run that fills whole bytes.
type Type struct {
	Name         string
	Block, Bytes int64
}

var byName = func() map[string]Type {
	types := make(map[string]Type)
	for _, t := range ggml {
		types[t.Name] = t
	}
	for _, t := range safetensors {
		types[t.Name] = t
	}
	return types
}()

// Named finds a type of either format. The names they share mean the same in both.
func Named(name string) (Type, bool) {
	t, ok := byName[name]
	return t, ok
}

// Size returns the bytes that a tensor of this type and shape takes.
func (t Type) Size(shape []int64) (int64, error) {
	// Zeros are left out of the product so that, once a shape is accepted, no
	// product of some of its dimensions can overflow either.
	elements, empty := int64(1), false
	for _, dim := range shape {
		if dim < 0 {
			return 0, fmt.Errorf("dimension %d is negative", dim)
		}
		empty = empty || dim == 0
		elements = product(elements, max(dim, 1))
	}
	size := product(elements/t.Block, t.Bytes)
	switch {
	case elements == math.MaxInt64 || size == math.MaxInt64:
		return 0, errors.New("its size overflows 64 bits")
	case empty:
		return 0, nil
	case elements%t.Block != 0:
		return 0, fmt.Errorf("%d elements of %s do not fill whole bytes (a multiple of %d does)", elements, t.Name, t.Block)
	}
	return size, nil
}

// product multiplies non-negative numbers, saturating at math.MaxInt64.
func product(a, b int64) int64 {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	if hi != 0 || lo > math.MaxInt64 {
		return math.MaxInt64
	}
	return int64(lo)
}
