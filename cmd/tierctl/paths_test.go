package main

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/tiered"
)

// commandLine runs tierctl, expects an exit status, and returns standard error.
func commandLine(t *testing.T, want int, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	if got := execute(t.Context(), args, io.Discard, &stderr); got != want {
		t.Fatalf("%q exits %d, want %d: %s", args, got, want, &stderr)
	}
	return stderr.String()
}

func TestNoOutputReplacesACheckpoint(t *testing.T) {
	model := writeTwoLayers(t)
	t.Chdir(filepath.Dir(model))
	before, err := os.ReadFile(model)
	if err := errors.Join(err, os.Symlink(model, "soft"), os.Link(model, "hard"), os.Link(model, ".s.lock")); err != nil {
		t.Fatal(err)
	}
	store, err := tiered.Open(tiered.Options{Device: "none", Socket: "live"})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	run := func(flag, path string) []string {
		return []string{"run", model, "--device", "none", "--passes", "1", flag, path}
	}
	for range 2 { // each replaces its own kind
		commandLine(t, exitOK, run("--trace", "t.jsonl")...)
		commandLine(t, exitOK, "simulate", "t.jsonl", "--svg", "c.svg")
	}

	refused := [][]string{run("--socket", "s"), run("--trace", "c.svg"), {"bench", "--write-reference", "absent/.."}}
	for _, path := range []string{model, "soft", "hard"} {
		refused = append(refused, run("--trace", path), run("--socket", path),
			[]string{"simulate", "t.jsonl", "--svg", path},
			[]string{"trace", path, "--socket", "live", "--duration", "1ms"},
			[]string{"bench", "--write-reference", path})
	}
	for _, args := range refused {
		if stderr := commandLine(t, exitFailure, args...); !strings.Contains(stderr, "not ") {
			t.Errorf("%q says %s", args, stderr)
		}
	}
	for _, path := range []string{model, "soft", "hard", ".s.lock"} {
		if after, err := os.ReadFile(path); !bytes.Equal(after, before) {
			t.Errorf("%s has changed (%v)", path, err)
		}
	}
}

func TestTildeIsTheHomeFolder(t *testing.T) {
	dir := filepath.Dir(writeTwoLayers(t))
	t.Setenv("HOME", dir)
	t.Chdir(t.TempDir())
	commandLine(t, exitOK, "run", "~/m.safetensors", "--device", "none", "--passes", "1", "--trace=~/t.jsonl", "--socket=~/s")
	commandLine(t, exitOK, "simulate", "~/t.jsonl", "--svg=~/c.svg")
	if _, err := os.Stat(filepath.Join(dir, "c.svg")); err != nil {
		t.Error(err)
	}

	config := "cache-dir = '~/cache'\n[[models]]\npath = '~/m'\nname = '~'\n"
	if err := os.WriteFile(filepath.Join(dir, "serve.toml"), []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("TIERSTORE_CACHE_DIR", "")
	t.Setenv("TIERSTORE_CONFIG", "~/serve.toml")
	t.Setenv("TIERSTORE_SOCKET", "~/s")
	var f serveFlags
	cmd := new(cobra.Command)
	f.define(cmd)
	if err := f.complete(cmd, nil); err != nil {
		t.Fatal(err)
	}
	if m := f.models[0]; f.cache.dir != dir+"/cache" || f.socket != dir+"/s" || m.path != dir+"/m" || m.name != "~" {
		t.Errorf("serve got %+v", f)
	}
	if got := tiered.DefaultSocket(); got != dir+"/s" {
		t.Errorf("the default socket is %s", got)
	}
}
