package checkpoint

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"strconv"
)

// ggufKind is the type of a metadata value.
type ggufKind uint32

const (
	ggufUint8 ggufKind = iota
	ggufInt8
	ggufUint16
	ggufInt16
	ggufUint32
	ggufInt32
	ggufFloat32
	ggufBool
	ggufString
	ggufArray
	ggufUint64
	ggufInt64
	ggufFloat64
)

// ggufKinds gives the size of each kind; for strings and arrays, the least.
var ggufKinds = [...]struct {
	name  string
	bytes uint64
}{
	ggufUint8: {"uint8", 1}, ggufUint16: {"uint16", 2}, ggufUint32: {"uint32", 4}, ggufUint64: {"uint64", 8},
	ggufInt8: {"int8", 1}, ggufInt16: {"int16", 2}, ggufInt32: {"int32", 4}, ggufInt64: {"int64", 8},
	ggufFloat32: {"float32", 4}, ggufFloat64: {"float64", 8},
	ggufBool: {"bool", 1}, ggufString: {"string", 8}, ggufArray: {"array", 12},
}

// ggufDecoder reads the fields of a header in order. Its first error sticks,
// and every later read gives zero.
type ggufDecoder struct {
	r         *bufio.Reader
	pos, size int64
	err       error
}

func newGGUFDecoder(r io.ReaderAt, size int64) *ggufDecoder {
	// Vocabularies take megabytes, and each read may cross a network.
	const readBytes = 1 << 20
	return &ggufDecoder{r: bufio.NewReaderSize(io.NewSectionReader(r, 0, size), int(min(size, readBytes))), size: size}
}

func (d *ggufDecoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

// holds reports whether the header has room for n more items of the given size.
func (d *ggufDecoder) holds(n, bytes uint64) bool {
	switch {
	case d.err != nil:
	case n > uint64(d.size-d.pos)/bytes:
		d.err = refuse(downloadAgain, "the file is truncated, or a length before byte %d is corrupt: the header runs past the file's %d bytes", d.pos, d.size)
	case n > uint64(maxGGUFHeader-d.pos)/bytes:
		d.err = corrupt("its header is too large: the limit is %d bytes", maxGGUFHeader)
	}
	return d.err == nil
}

func (d *ggufDecoder) skip(n uint64) {
	if d.holds(n, 1) {
		_, err := d.r.Discard(int(n))
		d.fail(shrunk(err))
		d.pos += int64(n)
	}
}

// next returns n bytes, at most maxNameBytes, that are valid until the next read.
func (d *ggufDecoder) next(n uint64) []byte {
	if !d.holds(n, 1) {
		return nil
	}
	b, err := d.r.Peek(int(n))
	if err != nil {
		d.fail(shrunk(err))
		return nil
	}
	d.skip(n)
	return b
}

func (d *ggufDecoder) unsigned(bytes uint64) uint64 {
	var word [8]byte
	copy(word[:], d.next(bytes))
	return binary.LittleEndian.Uint64(word[:])
}

func (d *ggufDecoder) uint32() uint32 { return uint32(d.unsigned(4)) }
func (d *ggufDecoder) uint64() uint64 { return d.unsigned(8) }

// int64 reads a dimension or an offset.
func (d *ggufDecoder) int64() int64 {
	n := d.uint64()
	if n > math.MaxInt64 {
		d.fail(corrupt("the dimension or offset %d before byte %d overflows 63 bits", n, d.pos))
		return 0
	}
	return int64(n)
}

// count reads how many items follow, each of at least the given size.
func (d *ggufDecoder) count(what string, limit, bytes uint64) int {
	n := d.uint64()
	if n > limit {
		d.fail(corrupt("its header claims %d %s: the limit is %d", n, what, limit))
	}
	if !d.holds(n, bytes) {
		return 0
	}
	return int(n)
}

func (d *ggufDecoder) name() string {
	n := d.uint64()
	if n > maxNameBytes {
		d.fail(corrupt("%v", nameTooLong(n)))
	}
	return string(d.next(n))
}

func (d *ggufDecoder) kind() ggufKind {
	kind := d.uint32()
	if kind >= uint32(len(ggufKinds)) {
		d.fail(corrupt("unknown metadata value type %d before byte %d", kind, d.pos))
		return 0
	}
	return ggufKind(kind)
}

// value reads a metadata value as text, or a summary of it if it is long.
func (d *ggufDecoder) value(kind ggufKind) string {
	switch kind {
	case ggufArray:
		element, n := d.skipArray(1)
		return fmt.Sprintf("[array of %d %s]", n, ggufKinds[element].name)
	case ggufString:
		n := d.uint64()
		if n > maxMetadataValue {
			d.skip(n)
			return summariseText(n)
		}
		return string(d.next(n))
	}
	bytes := ggufKinds[kind].bytes
	raw := d.unsigned(bytes)
	switch kind {
	case ggufInt8, ggufInt16, ggufInt32, ggufInt64:
		shift := 64 - 8*bytes
		return strconv.FormatInt(int64(raw<<shift)>>shift, 10)
	case ggufFloat32:
		return fmt.Sprint(math.Float32frombits(uint32(raw)))
	case ggufFloat64:
		return fmt.Sprint(math.Float64frombits(raw))
	case ggufBool:
		return strconv.FormatBool(raw != 0)
	default:
		return strconv.FormatUint(raw, 10)
	}
}

func (d *ggufDecoder) skipArray(depth int) (element ggufKind, n uint64) {
	if depth > maxNesting {
		d.fail(corrupt("the nesting of metadata arrays is deeper than the limit of %d", maxNesting))
	}
	element, n = d.kind(), d.uint64()
	if !d.holds(n, ggufKinds[element].bytes) {
		return element, 0
	}
	switch element {
	case ggufString:
		for i := uint64(0); i < n && d.err == nil; i++ {
			d.skip(d.uint64())
		}
	case ggufArray:
		for i := uint64(0); i < n && d.err == nil; i++ {
			d.skipArray(depth + 1)
		}
	default:
		d.skip(n * ggufKinds[element].bytes)
	}
	return element, n
}
