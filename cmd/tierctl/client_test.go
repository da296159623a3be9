package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// embedder is a program with a store on the default socket, and m.safetensors in its folder.
type embedder struct {
	t        *testing.T
	store    *tiered.Store
	consumer *tiered.Consumer
}

func newEmbedder(t *testing.T) *embedder {
	e := &embedder{t: t}
	dir, err := os.MkdirTemp("", "ctl") //nolint:usetesting // a socket's path must be short
	e.check(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	t.Chdir(dir)
	t.Setenv("TIERSTORE_SOCKET", filepath.Join(dir, "s"))
	var tensors []synth.Tensor
	for _, name := range []string{"layers.0.w", "layers.1.w", "layers.1.experts.0.w", "layers.1.experts.1.w"} {
		tensors = append(tensors, synth.Tensor{Name: name, DType: "U8", Shape: []int64{1 << 20}})
	}
	e.check(synth.Write("m.safetensors", tensors, synth.Noise(1)))
	e.store, err = tiered.Open(tiered.Options{Device: "sim", VRAM: 16 << 20, RAM: 32 << 20, Socket: tiered.DefaultSocket()})
	e.check(err)
	t.Cleanup(func() { e.check(e.store.Close()) })
	e.consumer = e.store.Consumer(0)
	return e
}

func (e *embedder) check(err error) {
	e.t.Helper()
	if err != nil {
		e.t.Fatal(err)
	}
}

func (e *embedder) load() *tiered.Model {
	m, err := e.store.Load(e.t.Context(), "m.safetensors")
	e.check(err)
	return m
}

func (e *embedder) use(m *tiered.Model) {
	lease, err := e.consumer.Acquire(e.t.Context(), m, "layers.0")
	e.check(err)
	e.check(errors.Join(lease.Release(), e.consumer.Sync(e.t.Context())))
}

// expect runs a command line, and matches all that it prints against the pattern.
func (e *embedder) expect(exit int, line, pattern string) string {
	e.t.Helper()
	var out bytes.Buffer
	if got := execute(e.t.Context(), strings.Fields(line), &out, &out); got != exit || !regexp.MustCompile(pattern).Match(out.Bytes()) {
		e.t.Fatalf("%s: want exit %d and %s; got exit %d and\n%s", line, exit, pattern, got, &out)
	}
	return out.String()
}

// onWrite is an output that lets a test act while the command runs.
type onWrite func(text string)

func (w onWrite) Write(p []byte) (int, error) {
	w(string(p))
	return len(p), nil
}

func TestCommandsMoveAModel(t *testing.T) {
	e := newEmbedder(t)
	e.expect(exitOK, "ls", "No models")
	e.expect(exitOK, "ls --json", `"models": \[\]`)
	e.expect(exitOK, "load m.safetensors --priority 2", "m, 4 MiB: 0 B in VRAM, 0 B in RAM, 4 MiB on disk; priority 2")
	e.expect(exitOK, "warm m layers.0", "1 MiB in VRAM")
	e.expect(exitOK, "pin m layers.1", "2 MiB in VRAM.*1 group pinned")
	e.expect(exitOK, "ls m", `m, from /.*/m.safetensors\s+GROUP.*\nlayers.0 +VRAM.*\nlayers.1 +VRAM.*pinned\nlayers.1.experts.0-1 +disk.*each of 2 experts`)
	e.expect(exitFailure, "budget --vram 64KiB", "pinned")
	e.expect(exitOK, "unpin m", "priority 2\n")
	e.expect(exitOK, "sleep m", "0 B in VRAM, 4 MiB in RAM.*asleep")
	e.expect(exitOK, "wake m --json", `"vram_bytes": 4194304`)
	e.expect(exitOK, "sleep m --to nvme", "4 MiB on disk")
	e.expect(exitOK, "warm m", "4 MiB in VRAM")
	e.expect(exitFailure, "budget --vram 8MiB --ram 1", "no room for staging")
	e.expect(exitOK, "budget", "of 16 MiB\nRAM.*of 32 MiB")
	e.expect(exitOK, "budget --vram 512KiB --ram 8MiB", `(?s)warning: the largest group of "m".*of 512 KiB.*of 8 MiB`)
	e.expect(exitOK, "budget --vram 50% --json", `"vram_budget_bytes": 2155872256`)
	e.expect(exitOK, "unload m --json", `"unloaded": "m"`)
	e.expect(exitFailure, "wake m", `model "m" not found`)
	e.expect(exitFailure, "ls m", `no model named "m"`)
}

func TestCommandsOnAStoreRefuseBadInput(t *testing.T) {
	e := newEmbedder(t)
	for _, line := range []string{
		"stats x", "stats --count 2", "stats --interval 1s", "stats --reset --watch", "pin", "wake a b", "load",
		"sleep m --to vram", "budget --ram 0", "trace", "trace t --duration soon",
	} {
		e.expect(exitUsage, line, "--help")
	}
	e.expect(exitFailure, "stats --socket absent", "no server at /.*/absent; start one with 'tierctl serve'")
	e.expect(exitFailure, "run m.safetensors --device none --socket s", "in use by another server")
	e.expect(exitFailure, "trace m.safetensors", "is not a trace")
	e.expect(exitFailure, "load other://m", "other:// is not supported")
	e.expect(exitFailure, "load absent", "/absent")
	for _, line := range []string{"load m.safetensors --name a\x1b[2J", "ls --groups", "ls --json", "unload a\x1b[2J"} {
		if out := e.expect(exitOK, line, `a\\(x|u00)1b\[2J`); strings.Contains(out, "\x1b") {
			t.Errorf("%q printed an escape: %q", line, out)
		}
	}
}

func TestUnloadUnderAnEmbedder(t *testing.T) {
	e := newEmbedder(t)
	m := e.load()
	lease, err := e.consumer.Acquire(t.Context(), m, "layers.0")
	e.check(err)
	e.expect(exitOK, "ls", "held by consumer 1")
	e.expect(exitFailure, "unload m", `still leased: layers.0 of "m" \(consumer 1\)`)
	e.check(lease.Release())
	e.expect(exitOK, "unload m", "Unloaded m")
	if _, err := e.consumer.Acquire(t.Context(), m, "layers.0"); !errors.Is(err, tiered.ErrClosed) || !strings.Contains(err.Error(), "unloaded") {
		t.Errorf("acquiring gave %v", err)
	}
	e.check(m.Unload(t.Context()))
}

func TestStatsOnceWatchedAndReset(t *testing.T) {
	e := newEmbedder(t)
	m := e.load()
	e.use(m)
	e.expect(exitOK, "stats", `(?s)sim, healthy.*disk +1 `)
	e.expect(exitOK, "stats --rates --interval 1ms", `disk +0.0/s`)
	e.expect(exitOK, "stats --watch --count 2 --interval 1ms", `^TIME.*\n(.*sim, healthy\n){2}$`)
	e.expect(exitOK, "stats --reset --json", `\n  "nvme_hits": 1,`)
	e.expect(exitOK, "stats --json", `\n  "nvme_hits": 0,`)

	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var lines []string
	watcher := onWrite(func(line string) {
		if lines = append(lines, line); len(lines) == 3 {
			interrupt()
		}
		e.use(m)
	})
	if exit := execute(ctx, strings.Fields("stats --watch --rates --interval 1ms --json"), watcher, io.Discard); exit != exitOK || len(lines) != 3 {
		t.Fatalf("exit %d, after %q", exit, lines)
	}
	var window stats.Snapshot
	var rates struct {
		PerSec map[string]float64 `json:"per_sec"`
	}
	e.check(errors.Join(json.Unmarshal([]byte(lines[2]), &window), json.Unmarshal([]byte(lines[2]), &rates)))
	if hits := rates.PerSec["vram_hits"] * window.Elapsed.Seconds(); strings.Count(lines[2], "\n") != 1 || window.VRAMHits != 1 || hits < 0.99 || hits > 1.01 {
		t.Errorf("want one hit on one line, got %s", lines[2])
	}
}

func TestTraceEndsWithItsClient(t *testing.T) {
	e := newEmbedder(t)
	m := e.load()
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	recording := onWrite(func(string) {
		e.use(m)
		e.expect(exitFailure, "trace t", "recording a trace already")
		interrupt()
	})
	if exit := execute(ctx, []string{"trace", "t"}, io.Discard, recording); exit != exitOK {
		t.Fatalf("exit %d", exit)
	}
	if data, err := os.ReadFile("t"); !bytes.Contains(data, []byte(`{"acquire":["m/layers.0"]`)) {
		t.Errorf("recorded %s (%v)", data, err)
	}
	e.expect(exitOK, "simulate t --vram 2MiB --json", "belady")
	e.expect(exitOK, "trace t --duration 1ms --json", `"bytes": [1-9]`)

	c, err := dial(t.Context(), "")
	e.check(err)
	file, err := c.startTrace(t.Context(), "t")
	e.check(errors.Join(err, file.Close()))
	c.Close()
	stop, err := e.store.Record(io.Discard)
	for ; errors.Is(err, tiered.ErrBusy); stop, err = e.store.Record(io.Discard) {
		runtime.Gosched()
	}
	e.check(err)
	e.check(stop())
}
