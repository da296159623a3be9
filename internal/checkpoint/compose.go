package checkpoint

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"unicode/utf8"

	"github.com/tierstore/tierstore/internal/checkpoint/dtype"
)

// typed is a tensor's entry in a safetensors header. A GGUF type has no name
// there, so such a tensor is written as U8, and the metadata has its true entry.
type typed struct {
	DType   string  `json:"dtype"`
	Shape   []int64 `json:"shape"`
	Offsets []int64 `json:"data_offsets,omitempty"`
}

// Compose lays tensors end to end in a safetensors file, and returns its header
// and size. It takes each one's Name, DType and Shape, and sets Offset and Bytes.
func Compose(tensors []Tensor) (head []byte, size int64, err error) {
	if len(tensors) == 0 {
		return nil, 0, errors.New("there are no tensors")
	}
	entries, metadata := make(map[string]any, len(tensors)), make(map[string]string)
	for i := range tensors {
		t := &tensors[i]
		if t.Bytes, err = sizeOf(t); err != nil {
			return nil, 0, fmt.Errorf("tensor %.200q: %w", t.Name, err)
		}
		if entries[t.Name] != nil {
			return nil, 0, fmt.Errorf("two tensors are named %q", t.Name)
		}
		if t.Bytes > math.MaxInt64/2-size {
			return nil, 0, errors.New("the tensors are too large for any file")
		}
		t.Offset, size = size, size+t.Bytes
		entry := typed{DType: t.DType, Shape: append([]int64{}, t.Shape...)}
		if _, native := dtype.Safetensors(t.DType); !native {
			text, _ := json.Marshal(entry) // strings and integers cannot fail
			metadata[t.Name], entry = string(text), typed{DType: "U8", Shape: []int64{t.Bytes}}
		}
		entry.Offsets = []int64{t.Offset, size}
		entries[t.Name] = entry
	}
	entries["__metadata__"] = metadata
	text, _ := json.Marshal(entries)
	const lengthBytes, align = 8, 4096
	text = append(text, bytes.Repeat([]byte{' '}, -(lengthBytes+len(text))&(align-1))...)
	if len(text) > maxSafetensorsHeader || len(metadata) > maxMetadataEntries {
		return nil, 0, fmt.Errorf("%d tensors are too many for one file", len(tensors))
	}
	head = append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
	for i := range tensors {
		tensors[i].Offset += int64(len(head))
	}
	return head, int64(len(head)) + size, nil
}

func sizeOf(t *Tensor) (int64, error) {
	typ, known := dtype.Named(t.DType)
	switch {
	case t.Name == "" || t.Name == "__metadata__" || !utf8.ValidString(t.Name):
		return 0, errors.New("a name must be UTF-8, and neither empty nor __metadata__")
	case len(t.Name) > maxNameBytes:
		return 0, nameTooLong(uint64(len(t.Name)))
	case len(t.Shape) > maxDims:
		return 0, fmt.Errorf("%d dimensions are more than the limit of %d", len(t.Shape), maxDims)
	case !known:
		return 0, fmt.Errorf("unknown dtype %.40q; use one of safetensors or GGUF, such as BF16 or Q4_K", t.DType)
	}
	return typ.Size(t.Shape)
}

// ReadComposed returns the tensors of a file whose header came from Compose.
func ReadComposed(r io.ReaderAt, size int64) ([]Tensor, error) {
	h, err := readSafetensors(r, size, new(tally))
	if err != nil {
		return nil, printable{err}
	}
	for i := range h.tensors {
		t := &h.tensors[i]
		text, disguised := h.metadata[t.Name]
		if !disguised {
			continue
		}
		var entry typed
		err := json.Unmarshal([]byte(text), &entry)
		t.DType, t.Shape = entry.DType, entry.Shape
		if n, sizeErr := sizeOf(t); err != nil || sizeErr != nil || n != t.Bytes {
			return nil, printable{corrupt("the metadata of tensor %q does not describe it", t.Name)}
		}
	}
	return h.tensors, nil
}
