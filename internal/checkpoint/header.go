package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"io"
	"math/bits"
	"slices"
	"unsafe"
)

// Values of Checkpoint.Format.
const (
	formatSafetensors = "safetensors"
	formatGGUF        = "gguf"
)

// header is what one weight file says of itself.
type header struct {
	format   string
	tensors  []Tensor
	metadata map[string]string
	warnings []string

	shapes []int64 // the slab that shapes are cut from
}

// readHeader parses and validates a file of either format, told apart by content.
func readHeader(r io.ReaderAt, size int64, model *tally) (*header, error) {
	head, err := readAt(r, 0, min(size, sniffBytes))
	if err != nil {
		return nil, err
	}
	switch sniff(head) {
	case formatSafetensors:
		return readSafetensors(r, size, model)
	case formatGGUF:
		return readGGUF(r, size, model)
	}
	return nil, notWeights(head)
}

func readAt(r io.ReaderAt, off, n int64) ([]byte, error) {
	buf := make([]byte, n)
	_, err := io.ReadFull(io.NewSectionReader(r, off, n), buf)
	return buf, shrunk(err)
}

// frozen spares a copy of bytes that will never be written again.
func frozen(data []byte) string { return unsafe.String(unsafe.SliceData(data), len(data)) }

// shrunk explains an end of file that came before the size the file had at open.
func shrunk(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return refuse("try again once nothing writes to it", "the file was truncated while it was read")
	}
	return err
}

// keepShape copies dims into a shared slab, which saves an allocation a tensor.
func (h *header) keepShape(dims []int64) []int64 {
	if h.shapes == nil || len(h.shapes) < len(dims) {
		h.shapes = make([]int64, 32*maxDims)
	}
	shape := h.shapes[:len(dims):len(dims)]
	h.shapes = h.shapes[len(dims):]
	copy(shape, dims)
	return shape
}

// place takes tensors whose offsets count from start, where the data begins.
// It checks that they are distinct, disjoint and inside the file, and leaves
// them in file order with absolute offsets. Gaps under align bytes are padding.
func (h *header) place(start, size, align int64) error {
	if name, ok := repeatedName(h.tensors); ok {
		return corrupt("duplicate tensor name %q", name)
	}
	slices.SortFunc(h.tensors, func(a, b Tensor) int {
		return cmp.Or(cmp.Compare(a.Offset, b.Offset), cmp.Compare(a.Bytes, b.Bytes))
	})
	if err := h.checkLength(start, size); err != nil {
		return err
	}
	end, last, unused := start, (*Tensor)(nil), int64(0)
	for i := range h.tensors {
		t := &h.tensors[i]
		if t.Offset += start; t.Bytes == 0 {
			t.Offset = min(t.Offset, size)
			continue
		}
		switch gap := t.Offset - end; {
		case gap < 0:
			return corrupt("tensors %q and %q overlap", last.Name, t.Name)
		case gap >= align && h.format == formatGGUF:
			// GGUF gives no sizes, so this is the only sign that the writer meant another by the type's id.
			return refuse("download it again or, if a fork of llama.cpp wrote it, use another quantisation",
				"%d bytes between %s and tensor %q belong to none, so the file is corrupt or its types have other sizes than ggml's", gap, describe(last), t.Name)
		case gap >= align:
			unused += gap
		}
		end, last = t.Offset+t.Bytes, t
	}
	if unused > 0 {
		h.warnings = append(h.warnings, fmt.Sprintf("%d bytes between tensors belong to none and are ignored", unused))
	}
	if size-end >= align {
		h.warnings = append(h.warnings, fmt.Sprintf("%d trailing bytes after the last tensor are ignored", size-end))
	}
	return nil
}

// checkLength refuses a file that ends before its tensors do.
func (h *header) checkLength(start, size int64) error {
	const largestFile = 1 << 62
	need, first := size, ""
	for _, t := range h.tensors {
		if t.Offset > largestFile-start || t.Bytes > largestFile-start-t.Offset {
			return corrupt("tensor %q lies beyond the end of any file", t.Name)
		}
		if end := start + t.Offset + t.Bytes; end > need && t.Bytes > 0 {
			need, first = end, cmp.Or(first, t.Name)
		}
	}
	if need > size {
		return refuse(downloadAgain, "the file is truncated: it has %d of %d bytes, and tensor %q runs past its end", size, need, first)
	}
	return nil
}

// repeatedName finds a name that two tensors share. Its table of positions is far
// smaller than a map of names, and so stays in cache for large models.
func repeatedName(tensors []Tensor) (string, bool) {
	seed, table := maphash.MakeSeed(), make([]uint32, 1<<bits.Len(uint(2*len(tensors))))
	mask := uint64(len(table) - 1)
	for i, t := range tensors {
		slot := maphash.String(seed, t.Name) & mask
		for ; table[slot] != 0; slot = (slot + 1) & mask {
			if tensors[table[slot]-1].Name == t.Name {
				return t.Name, true
			}
		}
		table[slot] = uint32(i + 1)
	}
	return "", false
}

func summariseText(bytes uint64) string { return fmt.Sprintf("[%d bytes of text]", bytes) }

// describe names what comes before a gap.
func describe(t *Tensor) string {
	if t == nil {
		return "the header"
	}
	return fmt.Sprintf("the %s tensor %q", t.DType, t.Name)
}
