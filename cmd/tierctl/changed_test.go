package main

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/tiered"
)

// fileChange befalls a checkpoint in use. Where the open file keeps its bytes, they must still be served.
type fileChange struct {
	apply      func(path, impostor string) error
	keepsBytes bool
}

var fileChanges = map[string]fileChange{
	"truncated": {apply: func(path, _ string) error { return os.Truncate(path, servedGroup) }},
	"overwritten": {apply: func(path, impostor string) error {
		other, err := os.ReadFile(impostor)
		return errors.Join(err, os.WriteFile(path, other, 0o600))
	}},
	"replaced": {func(path, impostor string) error { return os.Rename(impostor, path) }, true},
	"deleted":  {func(path, _ string) error { return os.Remove(path) }, true},
}

// eachChange runs a test on a fresh model of writeServed for each change. The change happens once.
func eachChange(t *testing.T, test func(t *testing.T, path string, change func() error, check func(error))) {
	for name, c := range fileChanges {
		t.Run(name, func(t *testing.T) {
			path, impostor := writeServed(t), filepath.Join(t.TempDir(), "impostor.safetensors")
			info, err := tiered.Inspect(t.Context(), path)
			mustServe(t, err)
			var tensors []synth.Tensor
			for _, tensor := range info.Tensors {
				tensors = append(tensors, synth.Tensor{Name: tensor.Name, DType: tensor.DType, Shape: tensor.Shape})
			}
			mustServe(t, synth.Write(impostor, tensors, synth.Noise(2)))
			// File times are coarse: a change in the tick of the writing might not show.
			mustServe(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))

			test(t, path, sync.OnceValue(func() error { return c.apply(path, impostor) }), func(err error) {
				t.Helper()
				switch {
				case c.keepsBytes && err != nil:
					t.Errorf("got %v, want the original bytes", err)
				case !c.keepsBytes && (!errors.Is(err, tiered.ErrChanged) || !strings.Contains(err.Error(), path)):
					t.Errorf("got %v, want an error that says %s changed", err, path)
				}
			})
		})
	}
}

// asWritten reads what writeServed wrote, whatever has become of the file.
func asWritten(tensor string, off int64, dst []byte) error {
	expert := strings.TrimPrefix(tensor, "layers.0.mlp.experts.")[0] - '0'
	synth.Noise(1)(int(expert), off, dst)
	return nil
}

// oneGroupAtATime has room for no second group, so each is read when its turn comes.
var oneGroupAtATime = storeFlags{device: "none", ram: size.Size{Bytes: servedGroup}}

func TestAFileChangesDuringARun(t *testing.T) {
	eachChange(t, func(t *testing.T, path string, change func() error, check func(error)) {
		ctx, con := t.Context(), newConsole(io.Discard, io.Discard)
		check(oneGroupAtATime.withEngine(ctx, con, path, func(e *engine) error {
			c := newChecker(e.info.Tensors, asWritten)
			_, err := runPasses(ctx, con, e, 2, func(lease weights) error {
				return errors.Join(change(), c.check(ctx, lease))
			})
			return err
		}))
	})
}

func TestAFileChangesDuringVerify(t *testing.T) {
	eachChange(t, func(t *testing.T, path string, change func() error, check func(error)) {
		ctx, con := t.Context(), newConsole(io.Discard, io.Discard)
		files, err := openPlain(ctx, path, remote.Options{})
		mustServe(t, err)
		defer files.Close()
		check(oneGroupAtATime.withEngine(ctx, con, path, func(e *engine) error {
			_, err := verify(ctx, con, e, func(tensor string, off int64, dst []byte) error {
				return errors.Join(files.read(tensor, off, dst), change())
			})
			return err
		}))
	})
}

func TestACommandWhoseFileChangesFailsByItsName(t *testing.T) {
	for _, command := range []string{"run", "verify"} {
		path := writeServed(t)
		// Trailing bytes earn a warning, which comes after the load and before the first read.
		mustServe(t, os.Truncate(path, 4*servedGroup))
		var stdout bytes.Buffer
		var message string
		stderr := onWrite(func(line string) {
			message = line
			mustServe(t, os.Truncate(path, servedGroup))
		})
		code := execute(t.Context(), []string{command, path, "--device=sim", "--json"}, &stdout, stderr)
		if code != exitFailure || stdout.Len() > 0 || !strings.Contains(message, path) || strings.Contains(message, "warning") {
			t.Errorf("%s: exit %d, output %q, last message %q", command, code, &stdout, message)
		}
	}
}

func TestAFileChangesUnderAClientOfServe(t *testing.T) {
	eachChange(t, func(t *testing.T, path string, change func() error, check func(error)) {
		ctx, d := t.Context(), newDaemon(t).start()
		d.notified("READY=1")
		store, err := tiered.Connect(ctx, d.socket)
		mustServe(t, err)
		defer store.Close()
		con := newConsole(io.Discard, io.Discard)
		check(withEngineOn(ctx, con, store, path, func(e *engine) error {
			c := newChecker(e.info.Tensors, asWritten)
			_, err := e.pass(ctx, con.progress("", 0), func(lease weights) error {
				return errors.Join(change(), c.check(ctx, lease))
			})
			return err
		}))
	})
}
