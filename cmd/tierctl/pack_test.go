package main

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/codec/codectest"
)

func TestPackCommand(t *testing.T) {
	dir := t.TempDir()
	write := func(name string, tensors ...synth.Tensor) string {
		path := filepath.Join(dir, name+".safetensors")
		if err := synth.Write(path, tensors, func(_ int, _ int64, dst []byte) { copy(dst, codectest.Gaussian(1, len(dst)/2)) }); err != nil {
			t.Fatal(err)
		}
		return path
	}
	expect := func(status int, text string, args ...string) []byte {
		t.Helper()
		var out bytes.Buffer
		got := execute(t.Context(), append([]string{"pack", "--cache-dir", filepath.Join(dir, "cache")}, args...), &out, &out)
		if got != status || !strings.Contains(out.String(), text) {
			t.Fatalf("pack %v: exit %d, want %d and %q in:\n%s", args, got, status, text, &out)
		}
		return out.Bytes()
	}
	norm := synth.Tensor{Name: "norm", DType: "F32", Shape: []int64{1000}}
	model := write("model", norm, synth.Tensor{Name: "w", DType: "BF16", Shape: []int64{100, 1000}})

	expect(exitUsage, "takes one PATH")
	expect(exitFailure, "absent", filepath.Join(dir, "absent"))
	expect(exitFailure, "the cache folder is full", model, "--cache-size", "100KiB")
	expect(exitFailure, "cannot be written", model, "--cache-dir", filepath.Join(model, "cache"))
	expect(exitOK, "only BF16, F8_E4M3, F16 and F32 tensors are packed", write("plain", norm))

	var r packReport
	err := json.Unmarshal(expect(exitOK, `"packed_bytes"`, model, "--json"), &r)
	if err != nil || r.Bytes != 204_000 || r.NewBytes != 200_000 || r.PackedBytes > 140_000 || len(r.DTypes) != 2 {
		t.Errorf("got %+v, error %v", r, err)
	}
	expect(exitOK, "there already", model)
}
