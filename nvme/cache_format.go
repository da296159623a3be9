package nvme

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/zeebo/xxh3"
)

// An entry is a header, its payload from the next multiple of 4096, and a
// checksum for each chunk of the payload. docs/reference/cache.md has the layout.
const (
	entryVersion = 1
	chunkSize    = 64 << 10
	sumSize      = 8

	// maxLabel is the most bytes that an entry's kind, key and metadata take together.
	maxLabel = 1 << 20
	// maxPayload keeps arithmetic on sizes from overflowing.
	maxPayload = 1 << 60
)

var (
	entryMagic = [8]byte{'T', 'I', 'E', 'R', 'S', 'T', 'O', 'R'}
	le         = binary.LittleEndian
)

// preamble begins entries of every version. Its own checksum tells a newer version from a flipped bit.
type preamble struct {
	Magic        [8]byte
	Version, Sum uint32
}

func newPreamble(version uint32) preamble {
	return preamble{entryMagic, version, uint32(xxh3.Hash(le.AppendUint32(entryMagic[:], version)))}
}

// fields follow the preamble in version 1.
type fields struct {
	Size            int64 // of the payload
	Stamp           int64 // the file's mtime at commit, in Unix seconds
	TableSum        uint64
	KindLen, KeyLen uint32
	MetaLen         uint32 // written as zero; that many bytes after the key are passed over
}

const fixedSize = 16 + 36 // a preamble and fields

type header struct {
	fields
	kind, key string
}

func newHeader(kind, key string) (*header, error) {
	if n := len(kind) + len(key); n > maxLabel {
		return nil, fmt.Errorf("a cache entry's kind and key take %d bytes; the limit is %d", n, maxLabel)
	}
	lengths := fields{KindLen: uint32(len(kind)), KeyLen: uint32(len(key))}
	return &header{fields: lengths, kind: kind, key: key}, nil
}

func (h *header) labelLen() int64 { return int64(h.KindLen) + int64(h.KeyLen) + int64(h.MetaLen) }
func (h *header) payload() int64  { return roundUp(fixedSize+h.labelLen()+sumSize, sector) }
func (h *header) table() int64    { return h.payload() + h.Size }
func (h *header) fileSize() int64 { return h.table() + chunks(h.Size)*sumSize }

func chunks(size int64) int64     { return (size + chunkSize - 1) / chunkSize }
func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// encodeFixed returns the preamble and f.
func (f fields) encodeFixed() []byte {
	// Append fails only for a type of no fixed size.
	b, _ := binary.Append(nil, le, newPreamble(entryVersion))
	b, _ = binary.Append(b, le, f)
	return b
}

// encode returns all that precedes the payload. It ends with its own checksum.
func (h *header) encode() []byte {
	b := slices.Concat(h.encodeFixed(), []byte(h.kind), []byte(h.key))
	b = append(b, make([]byte, int(h.payload())-len(b)-sumSize)...)
	return le.AppendUint64(b, xxh3.Hash(b))
}

// damage says what is wrong with an entry.
type damage string

func (d damage) Error() string { return string(d) }

const truncated damage = "it was truncated"

func isDamage(err error) bool { return errors.As(err, new(damage)) }

// checkVersion returns nil, a damage, an ErrCacheVersion or a failure to read.
func checkVersion(r io.ReaderAt, path string) error {
	var p preamble
	switch err := binary.Read(io.NewSectionReader(r, 0, fixedSize), le, &p); {
	case err != nil:
		return asDamage(err)
	case p != newPreamble(p.Version) || p.Version == 0:
		return damage("it does not begin as an entry does")
	case p.Version > entryVersion:
		return fmt.Errorf("%w: %s has version %d, and this tierstore knows up to %d; upgrade, delete that file, or %s",
			ErrCacheVersion, path, p.Version, entryVersion, chooseFolder)
	}
	return nil
}

// readHeader fails as checkVersion does.
func readHeader(r io.ReaderAt, path string, fileSize int64) (*header, error) {
	const badHeader damage = "its header fails its checksum"
	if err := checkVersion(r, path); err != nil {
		return nil, err
	}
	h := new(header)
	if err := binary.Read(io.NewSectionReader(r, int64(binary.Size(preamble{})), fixedSize), le, &h.fields); err != nil {
		return nil, asDamage(err)
	}
	if h.labelLen() > maxLabel || h.Size < 0 || h.Size > maxPayload {
		return nil, badHeader
	}
	raw := make([]byte, h.payload())
	if _, err := r.ReadAt(raw, 0); err != nil {
		return nil, asDamage(err)
	}
	label := bytes.NewBuffer(raw[fixedSize:])
	h.kind, h.key = string(label.Next(int(h.KindLen))), string(label.Next(int(h.KeyLen)))
	summed, sum := raw[:len(raw)-sumSize], le.Uint64(raw[len(raw)-sumSize:])
	switch {
	case xxh3.Hash(summed) != sum, !bytes.HasPrefix(summed, h.encodeFixed()): // the fields came from an earlier read
		return nil, badHeader
	case fileSize != h.fileSize():
		return nil, damage(fmt.Sprintf("it has %d bytes in place of %d", fileSize, h.fileSize()))
	}
	return h, nil
}

// readTable returns the chunks' checksums.
func (h *header) readTable(r io.ReaderAt) ([]byte, error) {
	table := make([]byte, chunks(h.Size)*sumSize)
	if _, err := r.ReadAt(table, h.table()); err != nil {
		return nil, asDamage(err)
	}
	if xxh3.Hash(table) != h.TableSum {
		return nil, damage("its table of checksums fails its own")
	}
	return table, nil
}

func asDamage(err error) error {
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return truncated
	case errors.Is(err, ErrChanged):
		return damage("its length changed")
	}
	return err
}
