package tiered

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/share"
)

// ownTempFolder makes the default socket one that no other store has.
func ownTempFolder(t *testing.T) string {
	dir, err := os.MkdirTemp("", "tiered") //nolint:usetesting // a socket's path must be short
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	t.Setenv("TMPDIR", dir)
	t.Setenv("XDG_RUNTIME_DIR", "")
	t.Setenv("TIERSTORE_SOCKET", "")
	return dir
}

func TestDefaultSocket(t *testing.T) {
	dir := ownTempFolder(t)
	if err := errors.Join(os.Mkdir(filepath.Dir(DefaultSocket()), 0o700), os.Chmod(filepath.Dir(DefaultSocket()), 0o777)); err != nil {
		t.Fatal(err)
	}
	if _, err := Open(Options{Device: "none", Socket: DefaultSocket()}); err == nil || !strings.Contains(err.Error(), "not a private folder") {
		t.Errorf("in a folder open to all: %v", err)
	}
	t.Setenv("XDG_RUNTIME_DIR", dir)
	inRuntime := DefaultSocket()
	t.Setenv("TIERSTORE_SOCKET", "chosen")
	if inRuntime != dir+"/tierstore.sock" || DefaultSocket() != "chosen" {
		t.Errorf("got %s and %s", inRuntime, DefaultSocket())
	}
}

func TestSentinelsCrossTheSocket(t *testing.T) {
	dir := ownTempFolder(t)
	ctx, path := t.Context(), filepath.Join(dir, "m.safetensors")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	check(synth.Write(path, []synth.Tensor{{Name: "layers.0.w", DType: "U8", Shape: []int64{9}}, {Name: "layers.1.w", DType: "U8", Shape: []int64{1 << 20}}}, synth.Noise(1)))
	s, err := Open(Options{Device: "sim", VRAM: 512 << 10, Socket: DefaultSocket()})
	check(err)
	defer s.Close()
	m, err := s.LoadWith(ctx, path, LoadOptions{Name: "m\xff"})
	check(err)
	lease, err := s.Consumer(0).Acquire(ctx, m, "layers.0")
	check(err)
	c, err := control.Dialer{Versions: wire.Versions, Codes: share.Codes}.Dial(ctx, DefaultSocket())
	check(err)
	defer c.Close()
	reading, writing, err := os.Pipe()
	check(err)
	defer reading.Close()
	defer writing.Close()

	expect := func(want error, method string, params any, files ...*os.File) {
		t.Helper()
		err := c.Call(ctx, method, params, nil, files...)
		if !errors.Is(err, want) {
			t.Fatalf("%s %+v: got %v, want %v", method, params, err, want)
		}
		if e, _ := errors.AsType[*control.Error](err); errors.Is(err, ErrTooLarge) && !strings.Contains(string(e.Detail), `"budget_bytes":524288`) {
			t.Errorf("detail %s", e.Detail)
		}
	}
	expect(ErrNotFound, wire.Pin, wire.Target{Model: "other"})
	expect(ErrNotFound, wire.Warm, wire.Target{Model: m.Name(), Groups: []string{"other"}})
	expect(ErrTooLarge, wire.Pin, wire.Target{Model: m.Name()})
	expect(ErrLeased, wire.Unload, wire.Target{Model: m.Name()})
	expect(ErrArgument, wire.Sleep, wire.Target{Model: m.Name()})
	expect(ErrArgument, wire.Load, wire.LoadParams{Path: "m.safetensors"})
	expect(fs.ErrNotExist, wire.Load, wire.LoadParams{Path: path + ".absent"})
	expect(ErrArgument, wire.Budget, wire.BudgetParams{VRAM: "0"})
	expect(ErrArgument, wire.Budget, wire.BudgetParams{RAM: "much"})
	expect(ErrArgument, wire.StartTrace, nil)
	expect(ErrArgument, wire.StartTrace, nil, writing)

	if err := s.Close(); !errors.Is(err, ErrLeased) {
		t.Fatal(err)
	}
	expect(nil, wire.Status, nil)
	expect(ErrClosed, wire.Wake, wire.Target{Model: m.Name()})
	check(errors.Join(lease.Release(), s.Close()))
	expect(control.ErrDisconnected, wire.Status, nil)
	if _, err := os.Lstat(DefaultSocket()); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the socket is left: %v", err)
	}
}
