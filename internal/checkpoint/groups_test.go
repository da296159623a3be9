package checkpoint

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// tensorsOf reads words such as "name" and "name:2x3x4" as U8 tensors.
func tensorsOf(spec string) (tensors []Tensor) {
	for word := range strings.FieldsSeq(spec) {
		name, dims, _ := strings.Cut(word, ":")
		t := Tensor{Name: name, DType: "U8", Shape: []int64{}}
		for dim := range strings.SplitSeq(dims, "x") {
			if n, err := strconv.ParseInt(dim, 10, 64); err == nil {
				t.Shape = append(t.Shape, n)
			}
		}
		t.Bytes = elements(t.Shape)
		tensors = append(tensors, t)
	}
	return tensors
}

// checkPartition checks that names are unique and that each byte is in one group.
func checkPartition(t rapid.TB, tensors []Tensor, groups []Group) {
	t.Helper()
	names, seen, parts := map[string]bool{"": true}, map[Member]bool{}, make([]int64, len(tensors))
	for _, g := range groups {
		if names[g.Name] || len(g.Members) == 0 {
			t.Fatalf("group %q is unnamed, repeated or empty", g.Name)
		}
		names[g.Name] = true
		for _, m := range g.Members {
			if seen[m] || m.Sliced && m.Index >= tensors[m.Tensor].Shape[0] {
				t.Fatalf("member %v is repeated or out of range", m)
			}
			seen[m] = true
			parts[m.Tensor]++
		}
	}
	for i, tensor := range tensors {
		whole := seen[Member{Tensor: i}]
		if whole && parts[i] != 1 || !whole && (parts[i] == 0 || parts[i] != tensor.Shape[0]) {
			t.Fatalf("tensor %v is in %d groups", tensor, parts[i])
		}
	}
}

// In want, a group is its name, "*" if it is an expert, and "=N" if it has N members rather than one.
func TestGroups(t *testing.T) {
	for title, c := range map[string]struct{ tensors, want string }{
		"llama": {
			"lm_head.weight model.embed_tokens.weight model.layers.10.a model.layers.2.a model.layers.2.b model.norm.weight",
			"embed_tokens layers.2=2 layers.10 norm lm_head",
		},
		"gpt2": {
			"transformer.h.0.ln_1.bias transformer.ln_f.bias transformer.ln_f.weight transformer.wpe.weight transformer.wte.weight",
			"wpe wte h.0 ln_f=2",
		},
		"bert": {
			"bert.pooler.dense.weight bert.encoder.layer.0.output.dense.weight bert.embeddings.LayerNorm.weight bert.embeddings.word_embeddings.weight",
			"embeddings=2 layer.0 pooler",
		},
		"t5": {
			"decoder.block.0.layer.0.w decoder.block.0.layer.1.w decoder.final_layer_norm.w encoder.block.0.layer.0.w encoder.final_layer_norm.w lm_head.w shared.w",
			"shared encoder.block.0 encoder.final_layer_norm decoder.block.0=2 decoder.final_layer_norm lm_head",
		},
		"multimodal": {
			"model.language_model.layers.0.w model.visual.blocks.0.w mtp.layers.0.w model.language_model.norm.w mm_projector.0.w",
			"visual.blocks.0 mm_projector.0 language_model.layers.0 language_model.norm mtp.layers.0",
		},
		"wrapper tells apart": {"layers.0.w model.layers.0.w", "layers.0 model.layers.0"},
		"experts": {
			"l.1.w l.0.mlp.experts.10.w l.0.mlp.experts.2.w l.0.mlp.experts.2.w_scale l.0.mlp.gate.w l.0.mlp.shared_experts.0.w",
			"l.0=2 l.0.experts.2*=2 l.0.experts.10* l.1",
		},
		"fused": {
			"l.0.mlp.experts.gate_up_proj_blocks:2x4x3x16 l.0.mlp.experts.gate_up_proj_bias:2x4 l.0.mlp.experts.input_scale l.0.mlp.router.w:2x4",
			"l.0=2 l.0.experts.0*=2 l.0.experts.1*=2",
		},
		"fused disagree":   {"l.0.experts.a:2x4x4 l.0.experts.b:3x4x4", "l.0=2"},
		"fused end to end": {"l.0.ffn.experts.mlp.w1:8x4", "l.0"},
		"fused but empty":  {"l.0.experts.a:4096x0x0", "l.0"},
		"fused too many":   {"l.0.experts.a:1000000000x1x1", "l.0"},
		"gguf": {
			"output.weight output_norm.weight blk.0.ffn_up_exps.weight:2x4x4 blk.0.ffn_norm_exps.weight:4 blk.0.ffn_up_shexp.weight blk.1.ffn_up.3.weight token_embd.weight",
			"token_embd blk.0=2 blk.0.experts.0* blk.0.experts.1* blk.1.experts.3* output_norm output",
		},
		"unknown": {"t10:1 t9:1 t2:100 t1:1 fc.bias:3 fc.weight:3", "fc=2 t1 t2 t9..t10=2"},
	} {
		t.Run(title, func(t *testing.T) {
			tensors := tensorsOf(c.tensors)
			groups := Groups(tensors)
			checkPartition(t, tensors, groups)
			var got []string
			for _, g := range groups {
				word := g.Name
				if g.Expert {
					word += "*"
				}
				if len(g.Members) > 1 {
					word += "=" + strconv.Itoa(len(g.Members))
				}
				got = append(got, word)
			}
			if !slices.Equal(got, strings.Fields(c.want)) {
				t.Errorf("got  %v\nwant [%s]", got, c.want)
			}
		})
	}
}

func TestUnknownNamesGiveGroupsOfSensibleSize(t *testing.T) {
	for _, c := range []struct {
		pattern       string
		bytes, groups int64
	}{
		{"t%d", 100, 16},
		{"unit_%d.norm.weight", 100, 16},
		{"embeddings.table_%d", 100, 16},
		{"t%d", 16 << 20, 100},
	} {
		tensors := make([]Tensor, 1600)
		for i := range tensors {
			tensors[i] = Tensor{Name: fmt.Sprintf(c.pattern, i), Bytes: c.bytes}
		}
		if got := len(Groups(tensors)); int64(got) != c.groups {
			t.Errorf("%+v: got %d groups", c, got)
		}
	}
}

func TestGroupsPartitionAnyNames(t *testing.T) {
	segment := rapid.SampledFrom([]string{"model", "layers", "experts", "norm", "embed", "x_exps", "0", "1", "01", "", "0#2"})
	rapid.Check(t, func(t *rapid.T) {
		tensors := make([]Tensor, rapid.IntRange(0, 40).Draw(t, "tensors"))
		for i := range tensors {
			name := strings.Join(rapid.SliceOfN(segment, 1, 5).Draw(t, "name"), ".")
			shape := rapid.SliceOfN(rapid.Int64Range(0, 2), 0, 3).Draw(t, "shape")
			tensors[i] = Tensor{Name: name, DType: "U8", Shape: shape, Bytes: elements(shape)}
		}
		checkPartition(t, tensors, Groups(tensors))
	})
}
