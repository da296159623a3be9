package main

// #include "bridge.h"
import "C"

import (
	"encoding/json"
	"math"
	"strings"
	"unsafe"

	"github.com/tierstore/tierstore/vram"
)

func required[T any](name string, p *T) error {
	if p == nil {
		return badArgument("%s is NULL", name)
	}
	return nil
}

func array[T any](name string, first *T, count C.size_t) ([]T, error) {
	switch {
	case count == 0:
		return nil, nil
	case first == nil:
		return nil, required(name, first)
	case count > math.MaxInt32:
		return nil, badArgument("%s cannot have %d elements", name, count)
	}
	return unsafe.Slice(first, count), nil
}

func groupNames(first *C.const_string, count C.size_t) ([]string, error) {
	return texts("groups", first, count)
}

func texts(name string, first *C.const_string, count C.size_t) ([]string, error) {
	pointers, err := array(name, first, count)
	if err != nil {
		return nil, err
	}
	names := make([]string, len(pointers))
	for i, p := range pointers {
		if p == nil {
			return nil, badArgument("%s[%d] is NULL", name, i)
		}
		names[i] = C.GoString(p)
	}
	return names, nil
}

// buffer is the caller's memory.
type buffer struct {
	host   []byte
	device vram.Ptr
	bytes  int64
}

func newBuffer(b *C.tierstore_buffer) (buffer, error) {
	switch {
	case b.bytes < 0:
		return buffer{}, badArgument("a buffer has %d bytes", b.bytes)
	case b.bytes == 0:
		return buffer{}, nil
	case (b.host == nil) == (b.device == 0):
		return buffer{}, badArgument("a buffer of %d bytes needs either host or device", b.bytes)
	case b.host == nil:
		return buffer{device: vram.Ptr(b.device), bytes: int64(b.bytes)}, nil
	}
	return buffer{host: unsafe.Slice((*byte)(b.host), b.bytes), bytes: int64(b.bytes)}, nil
}

// decode reads JSON into v. NULL and "" leave it as it is.
func decode(name string, text *C.const_char, v any) error {
	source := strings.TrimSpace(C.GoString(text))
	if source == "" {
		return nil
	}
	decoder := json.NewDecoder(strings.NewReader(source))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(v); err != nil {
		return badArgument("%s: %s", name, strings.TrimPrefix(err.Error(), "json: "))
	}
	if decoder.InputOffset() < int64(len(source)) {
		return badArgument("%s: text follows the JSON value", name)
	}
	return nil
}

func reply(out **C.char, v any) error {
	if err := required("json", out); err != nil {
		return err
	}
	text, err := json.Marshal(v)
	if err == nil {
		*out = C.CString(string(text))
	}
	return err
}
