package tiered_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/tiered"
)

// fixture is a checkpoint whose bytes are known. Its tensors are all U8.
type fixture struct {
	path    string
	tensors []synth.Tensor
	data    map[string][]byte
	bytes   int64
}

func u8(name string, shape ...int64) synth.Tensor {
	return synth.Tensor{Name: name, DType: "U8", Shape: shape}
}

func writeFixture(t testing.TB, seed uint64, tensors ...synth.Tensor) *fixture {
	t.Helper()
	f := &fixture{path: filepath.Join(t.TempDir(), "m.safetensors"), tensors: tensors, data: map[string][]byte{}}
	fill := synth.Noise(seed)
	for i, tensor := range tensors {
		size := int64(1)
		for _, n := range tensor.Shape {
			size *= n
		}
		f.data[tensor.Name], f.bytes = make([]byte, size), f.bytes+size
		fill(i, 0, f.data[tensor.Name])
	}
	noError(t, synth.Write(f.path, tensors, fill))
	return f
}

// transformer has layers of about two granules, in tensors of awkward sizes, and experts of a fraction of one.
func transformer(t testing.TB, granule int64, layers, experts int) *fixture {
	t.Helper()
	tensors := []synth.Tensor{u8("model.embed_tokens.weight", granule/64+1, 65)}
	for i := range layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		tensors = append(tensors,
			u8(layer+"attn.weight", granule+4097), u8(layer+"attn.scale"), u8(layer+"attn.empty", 0, 3),
			u8(layer+"mlp.weight", granule/128, 100), u8(layer+"norm.weight", 1001))
		for e := range experts {
			expert := fmt.Sprintf("%smlp.experts.%d.", layer, e)
			tensors = append(tensors, u8(expert+"weight", granule/3-512), u8(expert+"scale", 33))
		}
	}
	return writeFixture(t, 1, append(tensors, u8("lm_head.weight", granule-1))...)
}

// evenLayers has the groups layers.0 and on, each one tensor of the given size.
// If that is a granule or a few, no two groups share a block.
func evenLayers(t testing.TB, layers int, size int64) *fixture {
	t.Helper()
	tensors := make([]synth.Tensor, layers)
	for i := range tensors {
		tensors[i] = u8(layer(i)+".weight", size)
	}
	return writeFixture(t, uint64(layers), tensors...)
}

func layer(i int) string { return fmt.Sprintf("layers.%d", i) }

// part returns a part's bytes, picked one by one.
func (f *fixture) part(p tiered.Part) []byte {
	whole := f.data[p.Tensor]
	if p.Slice == nil {
		return whole
	}
	var shape []int64
	for _, tensor := range f.tensors {
		if tensor.Name == p.Tensor {
			shape = tensor.Shape
		}
	}
	inner := int64(1)
	for _, n := range shape[p.Slice.Dim+1:] {
		inner *= n
	}
	picked := []byte{}
	for i, b := range whole {
		if index := int64(i) / inner % shape[p.Slice.Dim]; p.Slice.Start <= index && index < p.Slice.Stop {
			picked = append(picked, b)
		}
	}
	return picked
}

var errWrongBytes = errors.New("wrong bytes")

// verify compares a lease of whole tensors with the checkpoint.
func (f *fixture) verify(ctx context.Context, l *tiered.Lease) error {
	err := fmt.Errorf("%w: %s has no tensors", errWrongBytes, l)
	for tensor := range l.Tensors() {
		if err = verifyTensor(ctx, l, tensor, f.data[tensor.Name]); err != nil {
			break
		}
	}
	return err
}

func verifyTensor(ctx context.Context, l *tiered.Lease, tensor tiered.Tensor, want []byte) error {
	if tensor.Ptr%256 != 0 || (tensor.Ptr == 0) != (len(want) == 0) {
		return fmt.Errorf("%w: %s, of %d bytes, lies at %#x", errWrongBytes, tensor.Name, len(want), tensor.Ptr)
	}
	got := make([]byte, tensor.Bytes)
	if err := l.ReadAt(ctx, got, tensor, 0); err != nil {
		return err
	}
	return compare(tensor.Name, got, want)
}

func compare(what string, got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w: %s has %d bytes for %d, and differs from offset %d", errWrongBytes, what, len(got), len(want), at)
}
