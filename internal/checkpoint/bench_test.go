package checkpoint

import (
	"fmt"
	"slices"
	"testing"
)

// BenchmarkOpen measures Open and Groups. Ten times the tensors should take ten times as long.
func BenchmarkOpen(b *testing.B) {
	expert := func(i int) string {
		return fmt.Sprintf("model.layers.%d.mlp.experts.%d.proj%d.weight", i/1536, i/6%256, i%6)
	}
	for _, c := range []struct {
		title string
		name  func(int) string
		files func(names []string) tree
	}{
		{"safetensors", expert, func(names []string) tree { return tree{single: safetensorsOf(names...)} }},
		{"shards", expert, shardsOf},
		{"gguf", expert, func(names []string) tree { return tree{"m.gguf": ggufOf(names...)} }},
		{"unknown", func(i int) string { return fmt.Sprint("tensor_", i) }, func(names []string) tree { return tree{single: safetensorsOf(names...)} }},
	} {
		for _, n := range []int{25_000, 250_000} {
			b.Run(fmt.Sprintf("%s/%d", c.title, n), func(b *testing.B) {
				names := make([]string, n)
				for i := range names {
					names[i] = c.name(i)
				}
				slices.Sort(names) // as writers do
				dir := c.files(names).write(b)
				b.ReportAllocs()
				for b.Loop() {
					ckpt, err := load(b, dir)
					must(b, err)
					Groups(ckpt.Tensors)
				}
			})
		}
	}
}

func shardsOf(names []string) tree {
	const shards = 10
	files := tree{}
	var pairs []string
	for part := range slices.Chunk(names, len(names)/shards) {
		file := fmt.Sprintf("model-%05d-of-%05d.safetensors", len(files)+1, shards)
		files[file] = safetensorsOf(part...)
		for _, name := range part {
			pairs = append(pairs, name, file)
		}
	}
	return files.with(tree{theIndex: indexOf(pairs...)})
}
