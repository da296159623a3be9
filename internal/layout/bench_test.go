package layout

import (
	"fmt"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/growth"
)

// BenchmarkGrowth measures Derive and New.
func BenchmarkGrowth(b *testing.B) {
	for _, c := range []struct {
		title, pattern string
		n              int
	}{
		{"layers", "layers.%d.weight", 10_000},
		{"fused-experts", "layers.%d.experts.weight", 60},
	} {
		b.Run(c.title, func(b *testing.B) {
			growth.Tenfold(b, c.n, func(n int) func() {
				const bytes = 256 << 16
				tensors := make([]checkpoint.Tensor, n)
				for i := range tensors {
					tensors[i] = checkpoint.Tensor{Name: fmt.Sprintf(c.pattern, i), DType: "U8", Shape: []int64{256, 256, 256}, Offset: int64(i) * bytes, Bytes: bytes}
				}
				return func() {
					groups, err := Derive(tensors)
					if err != nil {
						b.Fatal(err)
					}
					New(tensors, groups, 2<<20)
				}
			})
		})
	}
}
