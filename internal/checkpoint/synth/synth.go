// Package synth writes safetensors files of any size for tests, demos and benchmarks.
package synth

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/checkpoint/dtype"
)

const chunkBytes = 1 << 20

// Tensor describes one tensor to write. DType is a safetensors name such as "BF16".
type Tensor struct {
	Name, DType string
	Shape       []int64
}

// Write creates a safetensors file that holds tensors in the given order.
//
// fill must set dst to the bytes of tensors[t] from offset off, which is a
// multiple of 1 MiB. It is called from several goroutines at once.
func Write(path string, tensors []Tensor, fill func(t int, off int64, dst []byte)) error {
	header, sizes, err := encodeHeader(tensors)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	if _, err = f.Write(header); err == nil {
		err = writeChunks(f, split(int64(len(header)), sizes), fill)
	}
	return errors.Join(err, f.Close())
}

// encodeHeader returns all that precedes the data, and the size of each tensor.
func encodeHeader(tensors []Tensor) (header []byte, sizes []int64, err error) {
	type entry struct {
		DType   string   `json:"dtype"`
		Shape   []int64  `json:"shape"`
		Offsets [2]int64 `json:"data_offsets"`
	}
	// transformers looks for this format mark.
	entries := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	var end int64
	for _, t := range tensors {
		typ, ok := dtype.Safetensors(t.DType)
		if !ok {
			return nil, nil, fmt.Errorf("tensor %q has unknown dtype %q", t.Name, t.DType)
		}
		size, err := typ.Size(t.Shape)
		if err != nil {
			return nil, nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
		if _, taken := entries[t.Name]; taken {
			return nil, nil, fmt.Errorf("tensor name %q is taken", t.Name)
		}
		entries[t.Name] = entry{t.DType, append([]int64{}, t.Shape...), [2]int64{end, end + size}}
		sizes = append(sizes, size)
		end += size
	}
	text, err := json.Marshal(entries)
	if err != nil {
		return nil, nil, err
	}
	for len(text)%8 != 0 {
		text = append(text, ' ')
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), sizes, nil
}

// A chunk is size bytes from off in a tensor, bound for at in the file.
type chunk struct {
	tensor        int
	off, size, at int64
}

func split(at int64, sizes []int64) []chunk {
	var chunks []chunk
	for t, size := range sizes {
		for off := int64(0); off < size; off += chunkBytes {
			chunks = append(chunks, chunk{t, off, min(chunkBytes, size-off), at + off})
		}
		at += size
	}
	return chunks
}

func writeChunks(f *os.File, chunks []chunk, fill func(int, int64, []byte)) error {
	var workers errgroup.Group
	var next atomic.Int64
	for range min(runtime.GOMAXPROCS(0), len(chunks)) {
		workers.Go(func() error {
			buf := make([]byte, chunkBytes)
			for i := next.Add(1) - 1; i < int64(len(chunks)); i = next.Add(1) - 1 {
				c := chunks[i]
				fill(c.tensor, c.off, buf[:c.size])
				if _, err := f.WriteAt(buf[:c.size], c.at); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return workers.Wait()
}
