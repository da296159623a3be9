package main

import (
	"bytes"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/origin/origintest"
)

func TestCommandsTakeAURL(t *testing.T) {
	path, dir := writeTwoLayers(t), t.TempDir()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	hub := origintest.NewHub(t, map[string][]byte{"model.safetensors": data})
	t.Setenv("TIERSTORE_CACHE_DIR", os.DevNull) // so that a command that ignores the flag fails
	tierctl := func(want int, args ...string) (stdout []byte, stderr string) {
		t.Helper()
		var out, errs bytes.Buffer
		if got := execute(t.Context(), append(args, "--json", "--cache-dir", dir), &out, &errs); got != want {
			t.Errorf("%v: exit %d, want %d: %s", args, got, want, &errs)
		}
		return out.Bytes(), errs.String()
	}

	tierctl(exitUsage, "pull", path)
	for command, exit := range map[string]int{"pull": exitUsage, "inspect": exitFailure} {
		if _, message := tierctl(exit, command, "org/model"); !strings.Contains(message, origintest.Model) {
			t.Errorf("%s of a bare id said %q", command, message)
		}
	}
	if _, message := tierctl(exitFailure, "pull", origintest.Model, "--cache-size=1MiB"); !strings.Contains(message, "raise the cache-size") {
		t.Errorf("a pull beyond the limit said %q", message)
	}
	var pulled pullReport
	out, _ := tierctl(exitOK, "pull", origintest.Model)
	if err := json.Unmarshal(out, &pulled); err != nil || pulled.Bytes != int64(len(data)) || hub.Served.Load() != pulled.Bytes {
		t.Errorf("pull reported %s after %d bytes were served: %v", out, hub.Served.Load(), err)
	}

	t.Setenv("HF_HUB_OFFLINE", "1")
	for _, args := range [][]string{
		{"inspect"}, {"pull"}, {"pack"}, {"plan", "--device=sim"}, {"run", "--device=sim"}, {"verify", "--device=sim"},
		{"bench", "--device=sim", "--only=wake", "--rounds=1"},
	} {
		if out, _ := tierctl(exitOK, append(args, origintest.Model)...); !bytes.Contains(out, []byte(`"org/model"`)) {
			t.Errorf("%v reported %s", args, out)
		}
	}
	tierctl(exitFailure, "bench", "--device=sim", "--only=cold", origintest.Model)
}
