package synth

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint"
)

type memorySource struct{ *bytes.Reader }

func (memorySource) Name() string { return "" }
func (memorySource) Close() error { return nil }

func TestWriteReadsBack(t *testing.T) {
	tensors := []Tensor{{"z", "U8", []int64{3}}, {"scalar", "I64", nil}, {"large", "BF16", []int64{1025, 1025}}}
	path, noise := filepath.Join(t.TempDir(), "m.safetensors"), Noise(1)
	if err := Write(path, tensors, noise); err != nil {
		t.Fatal(err)
	}
	file, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	c, _, err := checkpoint.Open(t.Context(), path, func(string) (memorySource, error) { return memorySource{bytes.NewReader(file)}, nil })
	if err != nil || len(c.Tensors) != len(tensors) || len(c.Warnings) > 0 {
		t.Fatalf("Open = %+v, %v", c, err)
	}
	for i, got := range c.Tensors {
		want := make([]byte, got.Bytes)
		noise(i, 0, want)
		if got.Name != tensors[i].Name || !bytes.Equal(file[got.Offset:][:got.Bytes], want) {
			t.Errorf("tensor %d, %q, is not what was written", i, got.Name)
		}
	}
}

func TestWriteRefusesBadTensors(t *testing.T) {
	for _, tensors := range [][]Tensor{{{"a", "Q4_0", nil}}, {{"a", "U8", []int64{-1}}}, {{"a", "U8", nil}, {"a", "U8", nil}}} {
		if Write(filepath.Join(t.TempDir(), "m"), tensors, Noise(1)) == nil {
			t.Errorf("wrote %v", tensors)
		}
	}
}

func TestNoise(t *testing.T) {
	noise := func(seed uint64, tensor, start, stop int) []byte {
		dst := make([]byte, stop-start)
		Noise(seed)(tensor, int64(start), dst)
		return dst
	}
	all := noise(0, 0, 0, 40)
	for start := range all {
		for stop := start; stop <= len(all); stop++ {
			if !bytes.Equal(noise(0, 0, start, stop), all[start:stop]) {
				t.Fatalf("[%d, %d) differs from the whole", start, stop)
			}
		}
	}
	if bytes.Equal(all, noise(1, 0, 0, 40)) || bytes.Equal(all, noise(0, 1, 0, 40)) {
		t.Error("another seed or tensor gives the same bytes")
	}
}
