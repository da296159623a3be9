package main

import (
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/growth"
)

func TestConfigsOfAnOddShapeAreRefusedUnparsed(t *testing.T) {
	const n = 20_000
	for _, c := range []struct{ text, want string }{
		{"a = " + strings.Repeat("[", n), "line 1: brackets and dots nest deeper"},
		{"# it's\na = " + strings.Repeat("{a=", n), "line 2: brackets and dots nest deeper"},
		{strings.Repeat("a.", n) + "a = 1", "nest deeper"},
		{"a = '''x''''\nb = \"\\\"\"\n[" + strings.Repeat("a.", n) + "a]", "line 3: brackets and dots nest deeper"},
		{"[" + strings.Repeat("a", n) + "]", "a key is longer"},
		{`"` + strings.Repeat("a", n) + `" = {}`, "a key is longer"},
	} {
		path := writeConfig(t, c.text)
		growth.Within(t, 1<<20, func() {
			if _, err := readTOML(path); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%.40q: got %v, want %s", c.text, err, c.want)
			}
		})
	}
}

func TestStringsAndCommentsMayHoldAnything(t *testing.T) {
	odd := strings.Repeat("[{.", 200)
	for _, quote := range []string{`"`, `'`, `"""`, `'''`} {
		path := quote + odd + quote
		f, err := parseServe("--config", writeConfig(t, "#"+odd+"\nmodels = [ #"+odd+"\n{path = "+path+"}, {path = "+path+"}]"))
		if err != nil || len(f.models) != 2 || f.models[1].path != odd {
			t.Errorf("%s: got %.200v", quote, err)
		}
	}
}

// BenchmarkGrowth measures reading a config file of many models.
func BenchmarkGrowth(b *testing.B) {
	growth.Tenfold(b, 1_000, func(n int) func() {
		path := writeConfig(b, strings.Repeat("[[models]]\npath = \"/models/llama\"\nwarm = true\n", n))
		return func() {
			if _, err := parseServe("--config", path); err != nil {
				b.Fatal(err)
			}
		}
	})
}
