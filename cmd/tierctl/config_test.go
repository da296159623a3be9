package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/spf13/cobra"
)

func parseServe(args ...string) (*serveFlags, error) {
	var (
		flags serveFlags
		cmd   cobra.Command
	)
	flags.define(&cmd)
	if err := cmd.ParseFlags(args); err != nil {
		return nil, err
	}
	return &flags, flags.complete(&cmd, cmd.Flags().Args())
}

func writeConfig(t *testing.T, text string) (path string) {
	path = filepath.Join(t.TempDir(), "tierstore.toml")
	mustServe(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

func TestFlagsBeatTheEnvironmentWhichBeatsTheFile(t *testing.T) {
	t.Setenv("TIERSTORE_CONFIG", writeConfig(t, `
vram = 1
ram = 1
cache-size = 1
metrics = ":1"
pin = true
[[models]]
path = "a"
pin = false
`))
	t.Setenv("TIERSTORE_VRAM", "2")
	t.Setenv("TIERSTORE_RAM", "2")
	t.Setenv("TIERSTORE_CACHE_SIZE", "")
	t.Setenv("TIERSTORE_DRAIN_TIMEOUT", "2s")
	f, err := parseServe("--vram=3", "--metrics=off", "b")
	mustServe(t, err)
	got := []any{f.vram.Bytes, f.ram.Bytes, f.cache.limit.Bytes, f.drainTimeout, f.metrics, f.models}
	want := []any{int64(3), int64(2), int64(1), 2 * time.Second, "", []modelConfig{{path: "a"}, {path: "b", pin: true}}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}

	t.Setenv("TIERSTORE_WARM", "sure")
	if _, err := parseServe(); err == nil || err.Error() != "TIERSTORE_WARM=sure: use true or false" {
		t.Errorf("got %v", err)
	}
}

func TestTheExampleConfigReadsAsWindowsSavesItToo(t *testing.T) {
	example, err := os.ReadFile("../../deploy/tierstore.toml")
	mustServe(t, err)
	want := []modelConfig{{path: "/models/llama", name: "chat", priority: 1, warm: true}, {path: "/models/embedder.gguf", pin: true}}
	for _, text := range []string{string(example), "\ufeff" + strings.ReplaceAll(string(example), "\n", "\r\n")} {
		f, err := parseServe("--config", writeConfig(t, text))
		if err != nil || !reflect.DeepEqual(f.models, want) || f.vram.Percent != 80 || f.logEvery != time.Minute || !f.jsonLog {
			t.Errorf("got %+v, %v", f, err)
		}
	}
}

func TestBadConfigs(t *testing.T) {
	for text, want := range map[string]string{
		`log_stats = "1s"`:         `unknown key "log_stats"; the nearest known one is "log-stats"`,
		`VRAM = 1`:                 `the nearest known one is "vram"`,
		`config = "another"`:       `unknown key "config"`,
		"[[model]]":                `the nearest known one is "models"`,
		"[[models]]\nprority = 1":  `model 1: unknown key "prority"; the nearest known one is "priority"`,
		"[[models]]\nvram = 1":     "move it above the first [[models]]",
		"[[models]]\nwarm = 'yes'": `warm = "yes": use true or false`,
		"[[models]]\nname = 'a'":   "model 1: it has no path",
		"[models]\npath = 'a'":     "start each model with a line [[models]]",
		"models = ['a']":           "start each model with a line [[models]]",
		"vram = [1]":               "vram takes one value",
		"\nvram = 20GiB":           "line 2",
		"metrics = 9464":           "metrics = 9464: use HOST:PORT",
		"log-stats = 10":           "use a duration with its unit",
		"log-format = 'xml'":       "use text or json",

		strings.Repeat("#", maxConfigBytes+1): "over 1 MiB",
	} {
		path := writeConfig(t, text)
		if _, err := parseServe("--config", path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("%.40q: got %v, want %s", text, err, want)
		}
	}
	if _, err := parseServe("--config", "absent.toml"); err == nil || err.Error() != "config file absent.toml: no such file or directory" {
		t.Errorf("got %v", err)
	}
}
