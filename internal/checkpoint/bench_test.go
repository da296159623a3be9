package checkpoint

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/growth"
)

// BenchmarkOpenGrowth measures Open and Groups.
func BenchmarkOpenGrowth(b *testing.B) {
	named := func(pattern string) func(int) tree {
		return func(n int) tree {
			return tree{single: safetensorsOf(namesBy(n, func(i int) string { return fmt.Sprintf(pattern, i) })...)}
		}
	}
	for _, c := range []struct {
		title string
		n     int
		files func(n int) tree
	}{
		{"safetensors", 25_000, func(n int) tree { return tree{single: safetensorsOf(namesBy(n, expertTensor)...)} }},
		{"gguf", 25_000, func(n int) tree { return tree{"m.gguf": ggufOf(namesBy(n, expertTensor)...)} }},
		{"shards", 160, func(n int) tree { return shardsOf(namesBy(100*n, expertTensor), 100) }},
		{"unknown-names", 25_000, named("tensor_%d")},
		{"long-prefix", 2_000, named(strings.Repeat("p", 1000) + "_%d")},
		{"stacks", 5_000, named("stack%d.0.weight")},
		{"stale-shards", 160, staleShards},
		{"vocabulary", 250_000, func(n int) tree {
			tokens := le("tokens", ggufArray, ggufString, uint64(n)) + strings.Repeat(le("token"), n)
			return tree{"m.gguf": rawGGUF([]string{tokens}, []string{ggufTensor("a", 0, 0, 8)}, 32, 32)}
		}},
	} {
		b.Run(c.title, func(b *testing.B) {
			growth.Tenfold(b, c.n, func(n int) func() {
				dir := c.files(n).write(b)
				return func() {
					ckpt, err := load(b, dir)
					must(b, err)
					Groups(ckpt.Tensors)
				}
			})
		})
	}
}

func expertTensor(i int) string {
	return fmt.Sprintf("model.layers.%d.mlp.experts.%d.proj%d.weight", i/1536, i/6%256, i%6)
}

func namesBy(n int, name func(int) string) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = name(i)
	}
	slices.Sort(names) // as writers do
	return names
}

func shardsOf(names []string, each int) tree {
	files := tree{}
	var pairs []string
	for part := range slices.Chunk(names, each) {
		file := fmt.Sprintf("model-%05d-of-%05d.safetensors", len(files)+1, len(names)/each)
		files[file] = safetensorsOf(part...)
		for _, name := range part {
			pairs = append(pairs, name, file)
		}
	}
	return files.with(tree{theIndex: indexOf(pairs...)})
}

// staleShards is a model beside the first shards of n other saves.
func staleShards(n int) tree {
	files := unindexed.with(nil)
	for i := range n {
		files[fmt.Sprintf("model-00001-of-%05d.safetensors", i+3)] = fileOld
	}
	return files
}
