package synth

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
)

// Llama is the shape of a Llama model.
type Llama struct {
	Layers, Hidden, Intermediate, Heads, KVHeads, Vocabulary int64
}

// Reference returns the reference model's shape: 16 of Llama-3-8B's layers and a vocabulary of 32,000, 7.5 GB.
func Reference() Llama {
	return Llama{Layers: 16, Hidden: 4096, Intermediate: 14336, Heads: 32, KVHeads: 8, Vocabulary: 32000}
}

// Write writes a checkpoint of Gaussian BF16 weights, which transformers can load, into dir. It is the same every time.
func (m Llama) Write(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	config, err := json.MarshalIndent(map[string]any{
		"architectures": []string{"LlamaForCausalLM"}, "model_type": "llama", "dtype": "bfloat16",
		"num_hidden_layers": m.Layers, "hidden_size": m.Hidden, "intermediate_size": m.Intermediate,
		"num_attention_heads": m.Heads, "num_key_value_heads": m.KVHeads, "vocab_size": m.Vocabulary,
		"tie_word_embeddings": false,
	}, "", "  ")
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "config.json"), config, 0o644); err != nil {
		return err
	}
	tensors, noise := m.tensors(), Noise(1)
	weights, norms := gaussian(0, 0.02), gaussian(1, 0.02)
	return Write(filepath.Join(dir, "model.safetensors"), tensors, func(t int, off int64, dst []byte) {
		quantiles := weights
		if len(tensors[t].Shape) == 1 {
			quantiles = norms
		}
		noise(t, off, dst)
		for ; len(dst) >= 2; dst = dst[2:] {
			binary.LittleEndian.PutUint16(dst, quantiles[binary.LittleEndian.Uint16(dst)])
		}
	})
}

// gaussian returns the distribution's 65,536 quantiles as BF16, so that a uniform index draws from it.
func gaussian(mean, deviation float64) *[1 << 16]uint16 {
	var quantiles [1 << 16]uint16
	for i := range quantiles {
		quantiles[i] = uint16((math.Float32bits(float32(mean+deviation*normalQuantile(i))) + 0x8000) >> 16)
	}
	return &quantiles
}

// normalQuantile returns one of the 65,536 quantiles of the standard normal distribution.
func normalQuantile(i int) float64 { return math.Sqrt2 * math.Erfinv((float64(i)+0.5)/(1<<15)-1) }

func (m Llama) tensors() (all []Tensor) {
	add := func(name string, shape ...int64) {
		all = append(all, Tensor{Name: name + ".weight", DType: "BF16", Shape: shape})
	}
	kv := m.Hidden / m.Heads * m.KVHeads
	add("model.embed_tokens", m.Vocabulary, m.Hidden)
	for i := range m.Layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		add(layer+"input_layernorm", m.Hidden)
		add(layer+"self_attn.q_proj", m.Hidden, m.Hidden)
		add(layer+"self_attn.k_proj", kv, m.Hidden)
		add(layer+"self_attn.v_proj", kv, m.Hidden)
		add(layer+"self_attn.o_proj", m.Hidden, m.Hidden)
		add(layer+"post_attention_layernorm", m.Hidden)
		add(layer+"mlp.gate_proj", m.Intermediate, m.Hidden)
		add(layer+"mlp.up_proj", m.Intermediate, m.Hidden)
		add(layer+"mlp.down_proj", m.Hidden, m.Intermediate)
	}
	add("model.norm", m.Hidden)
	add("lm_head", m.Vocabulary, m.Hidden)
	return all
}
