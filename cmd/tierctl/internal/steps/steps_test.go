package steps

import (
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint"
)

func TestStepsAreMatricesInTheOrderOfAPass(t *testing.T) {
	var order []string
	for name := range strings.FieldsSeq(`embed_tokens layers.0.self_attn.q_proj layers.0.self_attn.k_proj layers.0.self_attn.v_proj
		layers.0.self_attn.o_proj layers.0.mlp.gate_proj layers.0.mlp.up_proj layers.0.mlp.down_proj layers.1.self_attn.q_proj lm_head`) {
		order = append(order, name+".weight")
	}
	for _, order := range [][]string{order, order[:len(order)-1]} {
		tensors := []checkpoint.Tensor{{Name: "layers.0.norm.weight", Shape: []int64{64}, Bytes: 128}, {Name: "norm.weight", Shape: []int64{0}}}
		for _, name := range slices.Sorted(slices.Values(order)) {
			tensors = append(tensors, checkpoint.Tensor{Name: name, Shape: []int64{256, 256}, Bytes: 128 << 10})
		}
		opts, err := Of(tensors)
		if err != nil || !slices.Equal(opts.Order, order) {
			t.Fatalf("got %v, %v", opts.Order, err)
		}
		if last := opts.Groups[len(order)]; !slices.Equal(opts.Resident, []string{last.Name}) || len(last.Parts) != 2 {
			t.Errorf("%v is resident, and the last group is %+v", opts.Resident, last)
		}
		if tied := !slices.Contains(order, "lm_head.weight"); slices.Equal(opts.Sparse, order[:1]) == tied {
			t.Errorf("tied %t: %v is sparse", tied, opts.Sparse)
		}
	}
}
