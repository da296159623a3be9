package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/cuda"
)

// failingDriver returns a folder with a driver whose calls all give code.
func failingDriver(t *testing.T, code int) (dir string) {
	t.Helper()
	binding, err := os.ReadFile("../../internal/cuda/driver.c")
	if err != nil {
		t.Fatal(err)
	}
	var source bytes.Buffer
	for _, call := range regexp.MustCompile(`\bF\((cu\w+)`).FindAllSubmatch(binding, -1) {
		fmt.Fprintf(&source, "int %s(void) { return %d; }\n", call[1], code)
	}
	dir = t.TempDir()
	cc := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-xc", "-", "-o", filepath.Join(dir, cuda.Library))
	cc.Stdin = &source
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return dir
}

// The loader reads its path as a process starts, so each driver gets a process.
func TestAutoWarnsOfABrokenDriver(t *testing.T) {
	const modelVariable = "TIERSTORE_TEST_MODEL"
	if model := os.Getenv(modelVariable); model != "" {
		os.Exit(execute(t.Context(), []string{"verify", model}, io.Discard, os.Stderr))
	}
	model, damaged := writeTwoLayers(t), t.TempDir()
	if err := os.WriteFile(filepath.Join(damaged, cuda.Library), []byte("short"), 0o600); err != nil {
		t.Fatal(err)
	}
	for dir, cause := range map[string]string{
		failingDriver(t, 100): "", // no device
		failingDriver(t, 802): "code 802; on a machine with NVSwitch",
		failingDriver(t, 803): "code 803; make libcuda.so.1 match",
		failingDriver(t, 999): "code 999",
		damaged:               filepath.Join(damaged, cuda.Library),
	} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		child := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), modelVariable+"="+model, "LD_LIBRARY_PATH="+dir)
		output, err := child.CombinedOutput()
		cancel()
		warnings := strings.Count(string(output), "going on without a GPU")
		if err != nil || warnings != min(len(cause), 1) || !strings.Contains(string(output), cause) {
			t.Errorf("want the cause %q, got %v: %s", cause, err, output)
		}
	}
}
