package nvrtc_test

import (
	"bytes"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/internal/nvrtc/nvrtctest"
)

const sine = `extern "C" __global__ void sine(float *x) { *x = sinf(*x); }`

func TestOptionsReachTheCompiler(t *testing.T) {
	library, dir := nvrtctest.Any(t), t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "sine.h"), []byte(sine), 0o666); err != nil {
		t.Fatal(err)
	}
	for want, p := range map[string]nvrtc.Program{
		"sin.approx":    {Source: sine, FastMath: true},
		".entry sine":   {Source: `#include "sine.h"`, IncludePaths: []string{dir}},
		".entry cosine": {Source: sine, Flags: []string{"-Dsine=cosine"}},
	} {
		if ptx, err := library.PTX(p, 80); !bytes.Contains(ptx, []byte(want)) || bytes.IndexByte(ptx, 0) >= 0 {
			t.Errorf("no %s in the PTX, or a NUL: %v", want, err)
		}
	}
	cubin, err := library.CUBIN(nvrtc.Program{Source: sine, MaxRegisters: 24}, 80)
	free, _ := library.CUBIN(nvrtc.Program{Source: sine}, 80)
	if !bytes.HasPrefix(cubin, []byte("\x7fELF")) || bytes.Equal(cubin, free) {
		t.Errorf("no CUBIN, or the same without a limit on registers: %v", err)
	}
}

func TestCompileErrors(t *testing.T) {
	library := nvrtctest.Any(t)
	for want, test := range map[string]struct {
		program nvrtc.Program
		arch    int
	}{
		`bad.cu(1): error: identifier "y" is undefined`: {nvrtc.Program{Name: "bad", Source: "__device__ int x = y;"}, 80},
		"--nonsense":       {nvrtc.Program{Source: sine, Flags: []string{"--nonsense"}}, 80},
		"gpu-architecture": {nvrtc.Program{Source: sine}, 11},
		"no code to load":  {nvrtc.Program{Source: sine, Flags: []string{"-dlto"}}, 80},
	} {
		_, err := library.CUBIN(test.program, test.arch)
		if _, ok := errors.AsType[*nvrtc.CompileError](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	if _, err := library.CUBIN(nvrtc.Program{Source: sine + "\x00"}, 80); err == nil {
		t.Error("compiled a source with a NUL")
	}
}

func TestSignalsStillArriveAfterACompilation(t *testing.T) {
	caught := make(chan os.Signal, 1)
	signal.Notify(caught, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(caught)
	if _, err := nvrtctest.Any(t).CUBIN(nvrtc.Program{Source: sine}, 80); err != nil {
		t.Fatal(err)
	}
	// Sent to this thread, a signal arrives on a goroutine's stack unless its handler has SA_ONSTACK.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for _, sent := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		if err := syscall.Tgkill(os.Getpid(), syscall.Gettid(), sent); err != nil {
			t.Fatal(err)
		}
		select {
		case got := <-caught:
			if got != sent {
				t.Errorf("sent %v, and caught %v", sent, got)
			}
		case <-time.After(time.Minute):
			t.Fatalf("%v was never caught", sent)
		}
	}
}

func TestFind(t *testing.T) {
	library, empty := nvrtctest.Any(t), t.TempDir()
	for _, test := range []struct {
		env  string
		need nvrtc.Need
		want string // in the error
	}{
		{"", nvrtc.Need{}, ""}, // the process has one loaded
		{library.Path, nvrtc.Need{Arch: 80, MaxMajor: library.Major}, ""},
		{filepath.Dir(library.Path), nvrtc.Need{}, ""},
		{library.Path, nvrtc.Need{Arch: 11}, "does not know sm_11"},
		{library.Path, nvrtc.Need{MaxMajor: 10}, "newer than a driver for CUDA 10"},
		{"off", nvrtc.Need{}, "is off"},
		{empty, nvrtc.Need{}, "install the CUDA toolkit"},
		{filepath.Join(empty, "absent.so"), nvrtc.Need{}, "absent.so"},
		{"doc.go", nvrtc.Need{}, "ELF"},
	} {
		t.Setenv(nvrtc.Env, test.env)
		found, err := nvrtc.Find(test.need)
		if test.want == "" && (err != nil || found.Version() != library.Version()) ||
			test.want != "" && (!errors.Is(err, nvrtc.ErrNotFound) || !strings.Contains(err.Error(), test.want)) {
			t.Errorf("%+v: got %v", test, err)
		}
	}
}
