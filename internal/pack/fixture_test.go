package pack

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/zeebo/xxh3"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

const testSegment = 1280 << 10 // more than a batch

type memFile struct {
	data  []byte
	read  atomic.Int64
	fault error
}

func (f *memFile) Version() string { return fmt.Sprintf("%x", xxh3.Hash(f.data)) }

func (f *memFile) Read(spans ...nvme.Span) error {
	for _, s := range spans {
		f.read.Add(int64(len(s.Dst)))
		if s.Run == 0 {
			s.Run = int64(len(s.Dst))
		}
		for dst, off := s.Dst, s.Off; len(dst) > 0; dst, off = dst[s.Run:], off+s.Stride {
			copy(dst[:s.Run], f.data[off:off+s.Run])
		}
	}
	return f.fault
}

type model struct {
	tensors []checkpoint.Tensor
	files   [2]memFile
}

func (m *model) add(file int, dtype string, data []byte) *model {
	f := &m.files[file]
	m.tensors = append(m.tensors, checkpoint.Tensor{DType: dtype, File: file, Offset: int64(len(f.data)), Bytes: int64(len(data))})
	f.data = append(f.data, data...)
	return m
}

func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// mixed has three segments of BF16, and tensors of every kind at odd offsets.
func mixed() *model {
	return new(model).
		add(0, "U8", noise(77)).
		add(0, "BF16", codectest.Gaussian(1, 50_001)).
		add(0, "BF16", codectest.Gaussian(2, 100)).
		add(0, "I32", noise(20_000)).
		add(0, "BF16", noise(20_002)).
		add(0, "BF16", codectest.Gaussian(3, 800_003)).
		add(1, "BF16", codectest.Gaussian(4, 3*8192)).
		add(1, "BF16", codectest.Gaussian(5, 8193))
}

// ofEveryDType has them in turn, twice, at odd offsets.
func ofEveryDType() *model {
	m := new(model)
	for i, d := range slices.Concat(codec.Packed.DTypes, codec.Packed.DTypes) {
		m.add(0, "U8", noise(3)).add(0, d.String(), codectest.Weights(d, uint64(i), 100_001))
	}
	return m.add(1, "F8_E4M3", codectest.Weights(codec.F8E4M3, 1, 50_000))
}

func cacheIn(dir string, limit int64) *nvme.Cache {
	return nvme.NewCache(nvme.CacheOptions{Dir: dir, Limit: limit}, stats.New(nil))
}

func (m *model) open(t *testing.T, cache *nvme.Cache) *Set {
	s := open(t.Context(), cache, m.tensors, []File{&m.files[0], &m.files[1]}, testSegment)
	t.Cleanup(func() { s.Close() })
	return s
}

func (m *model) packed(t *testing.T, cache *nvme.Cache) *Set {
	t.Helper()
	s := m.open(t, cache)
	if _, err := s.Pack(t.Context(), PackOptions{Workers: 3}); err != nil || !s.Complete() {
		t.Fatalf("complete: %t, error %v", s.Complete(), err)
	}
	return s
}

// whole returns the range of all of a file.
func (m *model) whole(file int) []Range {
	n := int64(len(m.files[file].data))
	return []Range{{File: file, Region: checkpoint.Region{Run: n, Rows: 1}, Len: n}}
}

// decode reads im in steps, over stale memory, and decodes it to size bytes.
func decode(im *Image, step, size int64) ([]byte, error) {
	packed, raw := bytes.Repeat([]byte{0xff}, int(im.Len())), make([]byte, size)
	for off := int64(0); off < im.Len(); off += step {
		if err := im.Read(packed[off:min(off+step, im.Len())], off); err != nil {
			return nil, err
		}
	}
	for _, p := range im.Parcels {
		err := codec.DecodeParcel(packed[p.Off:][:p.Len], p.Pieces, func(off uint64, n int) []byte { return raw[off:][:n] })
		if err != nil {
			return nil, err
		}
	}
	return raw, nil
}

func (m *model) check(t *testing.T, s *Set) {
	t.Helper()
	for i := range m.files {
		want := m.files[i].data
		if got, err := decode(s.Image(m.whole(i), 1<<20), 1<<20, int64(len(want))); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("file %d: wrong bytes, error %v", i, err)
		}
	}
}
