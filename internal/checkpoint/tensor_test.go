package checkpoint

import (
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/dtype"
)

func TestSlice(t *testing.T) {
	for _, c := range []struct {
		dtype       string
		shape       []int64
		dim         int
		start, stop int64
		want        Region
		refusal     string
	}{
		{"F32", []int64{4, 6}, 0, 1, 3, Region{124, 48, 48, 1}, ""},
		{"F32", []int64{4, 6}, 1, 2, 5, Region{108, 12, 24, 4}, ""},
		{"F32", []int64{4, 6}, 1, 0, 6, Region{100, 96, 96, 1}, ""},
		{"F32", []int64{4, 6}, 1, 3, 3, Region{100, 0, 0, 1}, ""},
		{"F32", []int64{1, 6}, 1, 2, 5, Region{108, 12, 12, 1}, ""},
		{"F32", []int64{0, 6}, 1, 2, 5, Region{100, 0, 0, 1}, ""},
		{"U8", []int64{2, 3, 5}, 1, 1, 2, Region{105, 5, 15, 2}, ""},
		{"Q4_K", []int64{3, 512}, 1, 256, 512, Region{244, 144, 288, 3}, ""},
		{"Q4_K", []int64{3, 512}, 0, 2, 3, Region{676, 288, 288, 1}, ""},
		{"F6_E2M3", []int64{4, 2}, 0, 2, 4, Region{103, 3, 3, 1}, ""},
		{"Q4_K", []int64{3, 512}, 1, 0, 128, Region{}, "multiple of 256"},
		{"F6_E2M3", []int64{4, 2}, 0, 1, 4, Region{}, "multiple of 2"},
		{"F4", []int64{2, 3}, 1, 0, 2, Region{}, "inside a byte"},
		{"F32", []int64{}, 0, 0, 1, Region{}, "no dimension 0"},
		{"F32", []int64{4}, 0, 2, 5, Region{}, "not a range"},
		{"F32", []int64{4}, 0, -1, 2, Region{}, "not a range"},
	} {
		typ, _ := dtype.Named(c.dtype)
		size, err := typ.Size(c.shape)
		must(t, err)
		got, shape, err := Tensor{DType: c.dtype, Shape: c.shape, Offset: 100, Bytes: size}.Slice(c.dim, c.start, c.stop)
		if c.refusal != "" {
			if err == nil || !strings.Contains(err.Error(), c.refusal) {
				t.Errorf("%+v: error = %v", c, err)
			}
			continue
		}
		want := slices.Clone(c.shape)
		want[c.dim] = c.stop - c.start
		if err != nil || got != c.want || !slices.Equal(shape, want) {
			t.Errorf("%+v: got %v, %v, %v", c, got, shape, err)
		}
	}
}
