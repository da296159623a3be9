package checkpoint

import (
	"errors"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
)

// ggufSaying returns a file with one metadata string.
func ggufSaying(key, value string, names ...string) string {
	tensors := make([]string, len(names))
	for i, name := range names {
		tensors[i] = ggufTensor(name, 0, uint64(32*i), 8)
	}
	return rawGGUF([]string{le(key, ggufString, value)}, tensors, 32, 32*len(names))
}

func TestGGUFModelIsToldFromItsHelpers(t *testing.T) {
	whole := []string{"token_embd.weight", "blk.0.attn_q.weight"}
	model := ggufSaying("general.name", "Eagle 7B MTP", whole...)
	for title, helper := range map[string]tree{
		"architecture":    {"a.gguf": ggufSaying("general.architecture", "eagle3", whole...)},
		"type":            {"a.gguf": ggufSaying("general.type", "adapter", whole...)},
		"own name":        {"z.gguf": ggufSaying("general.name", "Wren 0.5B Draft", whole...)},
		"file name":       {"wren-DRAFT-0.5B.gguf": ggufOf(whole...)},
		"no embeddings":   {"a.gguf": ggufOf("blk.0.attn_q.weight"), "z.gguf": ggufOf("blk.0.attn_q.weight")},
		"only last layer": {"root.gguf": ggufOf("token_embd.weight", "blk.40.attn_q.weight")},
	} {
		t.Run(title, func(t *testing.T) {
			helper["m.gguf"] = model
			c, err := load(t, helper.write(t))
			must(t, err)
			if c.Name != "m" || len(c.Warnings) != 1 || !strings.Contains(c.Warnings[0], "ignoring") {
				t.Errorf("chose %s, with warnings %q", c.Name, c.Warnings)
			}
		})
	}

	c, err := load(t, tree{"Root.gguf": model, "small.gguf": model}.write(t))
	if must(t, err); c.Name != "Root" {
		t.Errorf("chose %s over the file that is named as its folder", c.Name)
	}
	draft := ggufSaying("general.architecture", "dflash", "fc.weight")
	_, err = load(t, tree{"a.gguf": draft, "q4.gguf": model, "q8.gguf": model}.write(t))
	wantRefusal(t, err, "several models|headers|q4.gguf|q8.gguf")
	_, err = load(t, tree{"a.gguf": draft, "m.gguf": "version https://git-lfs"}.write(t))
	wantRefusal(t, err, "m.gguf|Git LFS")
}

func TestAbsentHubIDGetsAHint(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	for path, hinted := range map[string]bool{
		"org/name": true, "org/name@v1": true, filepath.Join(dir, "org/name"): true,
		"./name": false, "/org/name": false, "a/b/c": false, "org/name.gguf": false,
	} {
		if _, err := load(t, path); !errors.Is(err, fs.ErrNotExist) || strings.Contains(err.Error(), "hf://org/name") != hinted {
			t.Errorf("%s: %v", path, err)
		}
	}
}
