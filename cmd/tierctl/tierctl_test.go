package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/origin/remote"
)

// writeTwoLayers writes a checkpoint whose tensors each take more than one piece.
func writeTwoLayers(t *testing.T) (path string) {
	t.Helper()
	path = filepath.Join(t.TempDir(), "m.safetensors")
	shape := []int64{pieceSize + 100}
	tensors := []synth.Tensor{{Name: "layers.0.w", DType: "U8", Shape: shape}, {Name: "layers.1.w", DType: "U8", Shape: shape}}
	if err := synth.Write(path, tensors, synth.Noise(1)); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestVerifyNamesTheTensorThatDiffers(t *testing.T) {
	ctx, path := t.Context(), writeTwoLayers(t)
	files, err := openPlain(ctx, path, remote.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer files.Close()
	oneBitOff := func(tensor string, off int64, dst []byte) error {
		err := files.read(tensor, off, dst)
		if tensor == "layers.1.w" && off == pieceSize {
			dst[99] ^= 1
		}
		return err
	}

	con, flags := newConsole(io.Discard, io.Discard), storeFlags{device: "sim"}
	err = flags.withEngine(ctx, con, path, func(e *engine) error {
		_, err := verify(ctx, con, e, oneBitOff)
		return err
	})
	if want := `"layers.1.w" differs from its file at byte 1048675`; err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %s", err, want)
	}
}

func TestARefusalNamesABudgetThatWorks(t *testing.T) {
	path := writeTwoLayers(t)
	for device, flag := range map[string]string{"sim": "--vram", "none": "--ram"} {
		for _, command := range []string{"verify", "run"} {
			var stderr bytes.Buffer
			try := func(budget string) int {
				return execute(t.Context(), []string{command, path, "--device", device, flag, budget}, io.Discard, &stderr)
			}
			code := try("512KiB")
			_, remedy, ok := strings.Cut(strings.TrimSpace(stderr.String()), "use "+flag+" ")
			if code != exitFailure || !ok || try(remedy) != exitOK {
				t.Errorf("%s on %s: want a refusal, and success with its remedy; got %s", command, device, &stderr)
			}
		}
	}
}

// interrupter cancels at the first write, and keeps the last.
type interrupter struct {
	cancel context.CancelFunc
	last   string
}

func (w *interrupter) Write(p []byte) (int, error) {
	w.cancel()
	w.last = string(p)
	return len(p), nil
}

func TestInterruptEndsARun(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var stdout bytes.Buffer
	stderr := &interrupter{cancel: cancel}
	args := []string{"run", writeTwoLayers(t), "--json", "--device=sim", "--vram=2MiB", "--passes=1000000", "--log-stats=20ms"}
	if code := execute(ctx, args, &stdout, stderr); code != exitFailure || stdout.Len() > 0 || stderr.last != "tierctl: interrupted\n" {
		t.Errorf("exit %d, output %q, last message %q", code, &stdout, stderr.last)
	}
}

func TestDemoUsesEveryTierAndLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	var stdout, stderr bytes.Buffer
	if code := execute(t.Context(), []string{"demo", "--json"}, &stdout, &stderr); code != exitOK {
		t.Fatalf("exit %d: %s", code, &stderr)
	}
	var r demoReport
	if err := json.Unmarshal(stdout.Bytes(), &r); err != nil {
		t.Fatal(err)
	}
	if r.Device == "none" || r.VRAM+r.RAM >= r.Bytes {
		t.Errorf("ran with %+v; want a device, and budgets smaller than the model", r.setup)
	}
	if want := uint64(r.Checked); r.Stats.BytesDownloaded != want {
		t.Errorf("read back %d bytes, but claims to have checked %d", r.Stats.BytesDownloaded, want)
	}
	if last := r.Passes[demoPasses-1]; last.Read == 0 || last.Uploaded <= last.Read || r.Bytes <= last.Uploaded {
		t.Errorf("of %d bytes, the last pass moved %+v; want a share from each tier", r.Bytes, last)
	}
	if left, err := os.ReadDir(dir); err != nil || len(left) > 0 {
		t.Errorf("left %v behind (%v)", left, err)
	}
}

func TestProgressShowsOnlyOnATerminal(t *testing.T) {
	for _, terminal := range []bool{false, true} {
		var stderr bytes.Buffer
		con := newConsole(io.Discard, &stderr)
		con.terminal = terminal
		bar := con.progress("copying", 100)
		bar.add(50)
		bar.end()
		if shown := strings.Contains(stderr.String(), "copying"); shown != terminal {
			t.Errorf("terminal %t: wrote %q", terminal, &stderr)
		}
	}
}
