package checkpoint

import (
	"fmt"
	"slices"

	"github.com/tierstore/tierstore/internal/checkpoint/dtype"
)

// Tensor says what a tensor is and where its bytes lie.
type Tensor struct {
	Name, DType   string
	Shape         []int64 // outermost first, also for GGUF; never nil
	File          int     // index in the sources that Open returned
	Offset, Bytes int64   // from the start of that file
}

// Region is Rows runs of Run bytes, Stride apart, from Offset in a file.
// A contiguous region has Rows 1.
type Region struct{ Offset, Run, Stride, Rows int64 }

func contiguous(offset, bytes int64) Region {
	return Region{Offset: offset, Run: bytes, Stride: bytes, Rows: 1}
}

// Whole returns the region of all of t.
func (t Tensor) Whole() Region { return contiguous(t.Offset, t.Bytes) }

// Slice returns the region and shape of [start, stop) along dimension dim.
// It refuses a cut inside a quantisation block or a byte.
func (t Tensor) Slice(dim int, start, stop int64) (Region, []int64, error) {
	if dim < 0 || dim >= len(t.Shape) {
		return Region{}, nil, fmt.Errorf("tensor %q of shape %v has no dimension %d", t.Name, t.Shape, dim)
	}
	if start < 0 || start > stop || stop > t.Shape[dim] {
		return Region{}, nil, fmt.Errorf("tensor %q: [%d, %d) is not a range within dimension %d of shape %v",
			t.Name, start, stop, dim, t.Shape)
	}
	shape := slices.Clone(t.Shape)
	shape[dim] = stop - start
	switch {
	case shape[dim] == t.Shape[dim]:
		return t.Whole(), shape, nil
	case shape[dim] == 0 || t.Bytes == 0:
		return contiguous(t.Offset, 0), shape, nil
	}

	typ, ok := dtype.Named(t.DType)
	if !ok {
		return Region{}, nil, fmt.Errorf("tensor %q has unknown dtype %q", t.Name, t.DType)
	}
	rows, inner := elements(t.Shape[:dim]), elements(t.Shape[dim+1:])
	step := typ.Block / gcd(typ.Block, inner)
	if rows > 1 && t.Shape[dim]%step != 0 {
		return Region{}, nil, fmt.Errorf("tensor %q cannot be cut along dimension %d: its rows of %s end inside a byte "+
			"(the length, %d, is not a multiple of %d); cut an outer dimension", t.Name, dim, t.DType, t.Shape[dim], step)
	}
	if start%step != 0 || stop%step != 0 {
		return Region{}, nil, fmt.Errorf("tensor %q: [%d, %d) along dimension %d cuts inside a block of %d %s elements; "+
			"start and stop at a multiple of %d", t.Name, start, stop, dim, typ.Block, t.DType, step)
	}
	bytes := func(n int64) int64 { return n * inner / typ.Block * typ.Bytes }
	region := contiguous(t.Offset+bytes(start), bytes(stop-start))
	if rows > 1 {
		region.Rows, region.Stride = rows, bytes(t.Shape[dim])
	}
	return region, shape, nil
}

func elements(shape []int64) int64 {
	n := int64(1)
	for _, dim := range shape {
		n *= dim
	}
	return n
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
