package checkpoint

import (
	"io"
	"math/bits"
	"slices"
	"strconv"

	"github.com/tierstore/tierstore/internal/checkpoint/dtype"
)

const (
	ggufAlignmentKey     = "general.alignment"
	ggufDefaultAlignment = 32

	// The fewest bytes that a metadata entry and a tensor's description take.
	ggufEntryBytes  = 8 + 4 + 1
	ggufTensorBytes = 8 + 4 + 4 + 8
)

// readGGUF reads a file that is a magic number, a version, two counts, the
// metadata, the tensors' descriptions, padding, and data.
func readGGUF(r io.ReaderAt, size int64, model *tally) (*header, error) {
	d := newGGUFDecoder(r, size)
	d.skip(uint64(len("GGUF")))
	switch version := d.uint32(); {
	case d.err != nil:
		return nil, d.err
	case version != 0 && version&0xffff == 0:
		return nil, refuse("convert it with gguf-convert-endian, or download the little-endian file", "the file is big-endian GGUF")
	case version != 2 && version != 3:
		return nil, refuse("convert the model again with a current llama.cpp", "GGUF version %d is unsupported: only 2 and 3 are read", version)
	}
	tensors := d.count("tensors", maxTensors, ggufTensorBytes)
	entries := d.count("metadata entries", maxMetadataEntries, ggufEntryBytes)
	d.fail(model.addTensors(tensors))

	h := &header{format: formatGGUF}
	align := h.decodeMetadata(d, entries)
	if d.err != nil {
		return nil, d.err
	}
	for i := range tensors {
		t, err := h.decodeTensor(d, align)
		if err != nil {
			return nil, err
		}
		if i == cap(h.tensors) { // room follows what has been read, since the count may be corrupt
			h.tensors = append(make([]Tensor, 0, min(tensors, max(4*i, 1024))), h.tensors...)
		}
		h.tensors = append(h.tensors, t)
	}
	if err := model.addHeader(d.pos); err != nil {
		return nil, err
	}
	return h, h.place((d.pos+align-1)/align*align, size, align)
}

// decodeMetadata fills h.metadata and returns the alignment that it sets.
func (h *header) decodeMetadata(d *ggufDecoder, entries int) (align int64) {
	align = ggufDefaultAlignment
	h.metadata = make(map[string]string)
	for i := 0; i < entries && d.err == nil; i++ {
		key := d.name()
		kind := d.kind()
		value := d.value(kind)
		if _, repeated := h.metadata[key]; repeated {
			d.fail(corrupt("duplicate metadata key %q", key))
		}
		h.metadata[key] = value
		if key == ggufAlignmentKey {
			align, _ = strconv.ParseInt(value, 10, 64) // 0 on failure, which is refused
			if kind != ggufUint32 || bits.OnesCount64(uint64(align)) != 1 {
				d.fail(corrupt("%s is the %s %q, and must be a uint32 power of two", key, ggufKinds[kind].name, value))
			}
		}
	}
	return align
}

func (h *header) decodeTensor(d *ggufDecoder, align int64) (Tensor, error) {
	name, rank := d.name(), d.uint32()
	if rank > maxDims {
		return Tensor{}, corrupt("tensor %q has %d dimensions: the limit is %d", name, rank, maxDims)
	}
	var dims [maxDims]int64
	for i := range rank {
		dims[i] = d.int64()
	}
	id, offset := d.uint32(), d.int64()
	if d.err != nil {
		return Tensor{}, d.err
	}
	typ, err := dtype.GGML(id)
	if err != nil {
		return Tensor{}, refuse("use another quantisation of the model", "tensor %q has %v", name, err)
	}
	row := dims[0]
	t := Tensor{Name: name, DType: typ.Name, Shape: h.keepShape(dims[:rank]), Offset: offset}
	slices.Reverse(t.Shape)
	if row%typ.Block != 0 {
		return Tensor{}, corrupt("tensor %q has rows of %d elements, not a multiple of the %s block of %d", name, row, typ.Name, typ.Block)
	}
	if t.Bytes, err = typ.Size(t.Shape); err != nil {
		return Tensor{}, corrupt("tensor %q of shape %v: %v", name, t.Shape, err)
	}
	if offset%align != 0 {
		return Tensor{}, corrupt("tensor %q is at offset %d, not a multiple of the alignment, %d", name, offset, align)
	}
	return t, nil
}

// checkSplit checks that a GGUF file says it is part number (from 0) of count.
// Otherwise a renamed part, or one from another split, would pass for the model.
func (h *header) checkSplit(number, count int) error {
	// A merged file may keep these keys, with a count of 0.
	says, parts := h.number("split.no"), max(h.number("split.count"), 1)
	const remedy = "put all parts in one folder under their original names, NAME-00001-of-0000N.gguf and so on"
	switch {
	case parts > 1 && count == 1:
		return refuse(remedy, "the file is part %d of %d of a split GGUF, and the other parts are missing", says+1, parts)
	case parts != count || count > 1 && says != number:
		return refuse(remedy, "the file is named as part %d of %d, but its header says part %d of %d", number+1, count, says+1, parts)
	}
	return nil
}

// number returns a metadata value as an integer, or 0.
func (h *header) number(key string) int {
	n, _ := strconv.Atoi(h.metadata[key])
	return n
}
