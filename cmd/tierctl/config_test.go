package main

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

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

func writeConfig(t testing.TB, text string) (path string) {
	path = filepath.Join(t.TempDir(), "tierstore.toml")
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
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
	crlf := "\ufeff" + strings.ReplaceAll(string(example), "\n", "\r\n")
	wide, err := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(crlf)))
	mustServe(t, err)
	for _, text := range []string{string(example), crlf, string(wide)} {
		f, err := parseServe("--config", writeConfig(t, text))
		if err != nil || !reflect.DeepEqual(f.models, want) || f.vram.Percent != 80 || f.logEvery != time.Minute || !f.jsonLog {
			t.Errorf("got %+v, %v", f, err)
		}
	}
}

func TestSettingsReadAsEnvFilesAndScriptsWriteThem(t *testing.T) {
	for name, value := range map[string]string{"DEVICE": "sim\r", "WARM": "true ", "DRAIN_TIMEOUT": " 2s\r", "RAM": "1 GiB\r", "PIN": "\r"} {
		t.Setenv("TIERSTORE_"+name, value)
	}
	f, err := parseServe("--config", writeConfig(t, "vram = 2e10\ncache-size = 4294967296.0"))
	mustServe(t, err)
	got := []any{f.device, f.each, f.drainTimeout, f.ram.Bytes, f.vram.Bytes, f.cache.limit.Bytes}
	if want := []any{"sim", modelConfig{warm: true}, 2 * time.Second, int64(1 << 30), int64(2e10), int64(1 << 32)}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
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
