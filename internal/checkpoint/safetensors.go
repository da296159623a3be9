package checkpoint

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/tierstore/tierstore/internal/checkpoint/dtype"
	"github.com/tierstore/tierstore/internal/checkpoint/jsonscan"
)

// readSafetensors reads a file that is an 8-byte length, that much JSON, and data.
func readSafetensors(r io.ReaderAt, size int64, model *tally) (*header, error) {
	const lengthBytes = 8
	prefix, err := readAt(r, 0, lengthBytes)
	if err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(prefix)
	if length > maxSafetensorsHeader {
		return nil, corrupt("its header of %d bytes is too large: the limit is %d", length, maxSafetensorsHeader)
	}
	start := lengthBytes + int64(length)
	if start > size {
		return nil, refuse(downloadAgain, "the file is truncated: it has %d bytes, and its header alone takes %d", size, start)
	}
	if err := model.addHeader(start); err != nil {
		return nil, err
	}
	text, err := readAt(r, lengthBytes, int64(length))
	if err != nil {
		return nil, err
	}
	h, err := parseSafetensors(frozen(text))
	if err != nil {
		return nil, corrupt("invalid safetensors header: %v", err)
	}
	if err := model.addTensors(len(h.tensors)); err != nil {
		return nil, err
	}
	return h, h.place(start, size, 1)
}

func parseSafetensors(text string) (*header, error) {
	const shortestEntry = len(`"":{"dtype":"U8","shape":[],"data_offsets":[0,0]}`)
	h := &header{
		format:  formatSafetensors,
		tensors: make([]Tensor, 0, min(strings.Count(text, "{"), len(text)/shortestEntry)),
	}
	s := jsonscan.New(text)
	err := s.Object(func(name string) error {
		switch {
		case name == "__metadata__":
			return h.scanMetadata(s)
		case len(name) > maxNameBytes:
			return nameTooLong(uint64(len(name)))
		}
		t, err := h.scanTensor(s)
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
		t.Name = name
		h.tensors = append(h.tensors, t)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return h, s.End()
}

func nameTooLong(bytes uint64) error {
	return fmt.Errorf("a name of %d bytes is too long: the limit is %d", bytes, maxNameBytes)
}

func (h *header) scanTensor(s *jsonscan.Scanner) (Tensor, error) {
	var (
		typ            dtype.Type
		shape, offsets []int64
		dims           [maxDims]int64
		pair           [2]int64
	)
	err := s.Object(func(key string) (err error) {
		var repeated bool
		switch key {
		case "dtype":
			repeated = typ.Name != ""
			typ, err = scanDType(s)
		case "shape":
			repeated = shape != nil
			shape, err = scanCounts(s, "shape's dimensions", dims[:])
		case "data_offsets":
			repeated = offsets != nil
			offsets, err = scanCounts(s, "data_offsets", pair[:])
		default:
			err = s.Skip()
		}
		if repeated {
			return fmt.Errorf("duplicate field %q", key)
		}
		return err
	})
	switch {
	case err != nil:
		return Tensor{}, err
	case typ.Name == "":
		return Tensor{}, errors.New("dtype is missing")
	case shape == nil:
		return Tensor{}, errors.New("shape is missing")
	case len(offsets) != 2:
		return Tensor{}, errors.New("data_offsets is missing or not a pair")
	case pair[0] > pair[1]:
		return Tensor{}, fmt.Errorf("data_offsets %v end before they begin", pair)
	}
	t := Tensor{DType: typ.Name, Shape: h.keepShape(shape), Offset: pair[0]}
	if t.Bytes, err = typ.Size(t.Shape); err != nil {
		return Tensor{}, fmt.Errorf("shape %v: %w", t.Shape, err)
	}
	if span := pair[1] - pair[0]; span != t.Bytes {
		return Tensor{}, fmt.Errorf("size mismatch: %s of shape %v takes %d bytes, but data_offsets span %d", t.DType, t.Shape, t.Bytes, span)
	}
	return t, nil
}

func scanDType(s *jsonscan.Scanner) (dtype.Type, error) {
	name, err := s.Text()
	if err != nil {
		return dtype.Type{}, fmt.Errorf("dtype: %w", err)
	}
	typ, ok := dtype.Safetensors(name)
	if !ok {
		return typ, fmt.Errorf("unknown dtype %.40q", name)
	}
	return typ, nil
}

// scanCounts reads an array of numbers into buf, which sets the limit on its length.
func scanCounts(s *jsonscan.Scanner, what string, buf []int64) ([]int64, error) {
	n := 0
	err := s.Array(func() (err error) {
		if n == len(buf) {
			return fmt.Errorf("more than the limit of %d", n)
		}
		buf[n], err = s.Count()
		n++
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", what, err)
	}
	return buf[:n], nil
}

// scanMetadata keeps values that are not strings as written. The format allows
// only strings, but no tensor's bytes depend on them.
func (h *header) scanMetadata(s *jsonscan.Scanner) error {
	if h.metadata != nil {
		return errors.New("duplicate __metadata__")
	}
	h.metadata = make(map[string]string)
	if s.Peek() == 'n' { // null
		return s.Skip()
	}
	return s.Object(func(key string) error {
		switch {
		case len(key) > maxNameBytes:
			return nameTooLong(uint64(len(key)))
		case len(h.metadata) == maxMetadataEntries:
			return fmt.Errorf("more metadata entries than the limit of %d", maxMetadataEntries)
		}
		scan := s.Raw
		if s.Peek() == '"' {
			scan = s.Text
		}
		value, err := scan()
		if len(value) > maxMetadataValue {
			value = summariseText(uint64(len(value)))
		}
		h.metadata[key] = value
		return err
	})
}
