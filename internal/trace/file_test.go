package trace

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestCreateReplacesOnlyATrace(t *testing.T) {
	for before, want := range map[string]error{
		"": nil, "{\"version\":1}\n": nil, "{\"acquire\":[]}\n": nil,
		"GGUF\x03": ErrForeign, "{\n  \"vocab_size\": 32000\n}\n": ErrForeign,
	} {
		path := filepath.Join(t.TempDir(), "file")
		if err := os.WriteFile(path, []byte(before), 0o600); err != nil {
			t.Fatal(err)
		}
		file, err := Create(path)
		left := before
		if err == nil {
			left, err = "", file.Close()
		}
		if after, _ := os.ReadFile(path); !errors.Is(err, want) || string(after) != left {
			t.Errorf("over %q: got %v, want %v; the file holds %q", before, err, want, after)
		}
	}
}
