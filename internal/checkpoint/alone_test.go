package checkpoint

import (
	"path/filepath"
	"testing"
)

func TestOpenAlone(t *testing.T) {
	dir := tree{shard2: safetensorsOf("a", "b"), single: safetensorsOf(), "m-00001-of-00002.gguf": ggufPart(1, 2, "a")}.write(t)
	for name, want := range map[string]int{shard2: 2, single: 0, "m-00001-of-00002.gguf": 1} {
		c, files, err := OpenAlone(t.Context(), filepath.Join(dir, name), openFile)
		must(t, err)
		must(t, files[0].Close())
		if len(c.Tensors) != want || len(files) != 1 {
			t.Errorf("%s: %d tensors in %d files, want %d in one", name, len(c.Tensors), len(files), want)
		}
	}
	_, _, err := OpenAlone(t.Context(), dir, openFile)
	wantRefusal(t, err, "one weight file")
}
