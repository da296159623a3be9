package pack

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
)

// quickDir returns a folder in memory if there is one, where a fuzzer need not wait for a disk.
func quickDir(t testing.TB) string {
	dir, err := os.MkdirTemp("/dev/shm", "tierstore-fuzz") //nolint:usetesting // t.TempDir may be on a disk
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir
}

// replace commits payload as seg's entry, so that the cache's checksums vouch for it.
func replace(t testing.TB, cache *nvme.Cache, seg *segment, payload []byte) {
	draft, err := cache.Create(t.Context(), kind, seg.key, int64(len(payload)))
	if err != nil {
		t.Fatal(err)
	}
	_, writeErr := draft.WriteAt(payload, 0)
	entry, err := draft.Commit(t.Context(), int64(len(payload)))
	if err = errors.Join(writeErr, err); err != nil {
		t.Fatal(err)
	}
	entry.Close()
}

// FuzzImage gives a segment any index and patched frames, and lays any slice out
// from it. Frames that were not patched must decode to the file's bytes. Others
// may decode to anything, but only inside the ranges.
func FuzzImage(f *testing.F)      { fuzzImage(f, codec.BF16) }
func FuzzImageOfFP8(f *testing.F) { fuzzImage(f, codec.F8E4M3) }
func FuzzImageOfF16(f *testing.F) { fuzzImage(f, codec.F16) }
func FuzzImageOfF32(f *testing.F) { fuzzImage(f, codec.F32) }

func fuzzImage(f *testing.F, d codec.DType) {
	m := new(model).
		add(0, "U8", noise(77)).
		add(0, d.String(), codectest.Weights(d, 1, 2*codec.FrameSize/d.Width()+1001)).
		add(0, "F32", noise(300)).
		add(0, d.String(), noise(minTensor+d.Width())).
		add(0, d.String(), codectest.Weights(d, 2, minTensor/d.Width()+1))
	data, files, cache := m.files[0].data, []File{&m.files[0]}, cacheIn(quickDir(f), 0)
	size := int64(len(data))
	s := open(f.Context(), cache, m.tensors, files, testSegment)
	if _, err := s.Pack(f.Context(), PackOptions{}); err != nil {
		f.Fatal(err)
	}
	seg := s.segments[0]
	sound := make([]byte, seg.held.Load().Size())
	if err := errors.Join(seg.held.Load().Read(nvme.Span{Dst: sound}), s.Close()); err != nil {
		f.Fatal(err)
	}
	frames, index := sound[:int64(len(sound))-seg.indexSize()], sound[int64(len(sound))-seg.indexSize():]

	f.Add(index, true, uint16(0), []byte{}, uint16(70), uint16(999), uint16(13), uint8(3), uint16(5), uint16(4000))
	f.Add(index, true, uint16(3), []byte{0xff, 0xff}, uint16(0), uint16(40_000), uint16(0), uint8(0), uint16(0), uint16(0))
	f.Add(slices.Concat(index[2:4], index[:2], index[4:]), true, uint16(0), []byte{}, uint16(0), uint16(9), uint16(0), uint8(0), uint16(0), uint16(0))
	f.Add(slices.Concat([]byte{0, 0x40}, index[2:]), true, uint16(0), []byte{}, uint16(0), uint16(9), uint16(0), uint8(0), uint16(0), uint16(0))
	f.Add(index[:3], false, uint16(0), []byte{}, uint16(0), uint16(0), uint16(0), uint8(0), uint16(0), uint16(0))

	f.Fuzz(func(t *testing.T, index []byte, fit bool, at uint16, patch []byte, off, run, gap uint16, rows uint8, skip, step uint16) {
		stored := len(frames)
		if fit { // the sizes add up, which gets past the last check of an index
			stored = 0
			for i := 0; i+indexWidth <= min(len(index), int(seg.indexSize())); i += indexWidth {
				stored += int(le.Uint16(index[i:]))
			}
		}
		payload := make([]byte, stored, stored+len(index))
		copy(payload, frames)
		copy(payload[int(at)%(stored+1):], patch)
		payload = append(payload, index...)
		intact := bytes.Equal(payload, sound)
		replace(t, cache, seg, payload)
		s := open(t.Context(), cache, m.tensors, files, testSegment)
		defer s.Close()

		g := checkpoint.Region{Offset: int64(off) % size}
		g.Run = 1 + int64(run)%(size-g.Offset)
		g.Stride = g.Run + int64(gap)
		g.Rows = 1 + int64(rows)%(1+(size-g.Offset-g.Run)/g.Stride)
		slice := Range{Region: g, Skip: int64(skip) % (g.Run * g.Rows), Dst: uint64(size)}
		slice.Len = g.Run*g.Rows - slice.Skip
		var picked []byte
		for row := range g.Rows {
			picked = append(picked, data[g.Offset+row*g.Stride:][:g.Run]...)
		}
		want := slices.Concat(data, picked[slice.Skip:])

		im := s.Image(append(m.whole(0), slice), minParcel)
		if im == nil {
			if intact && !s.Complete() {
				t.Fatal("a sound segment was refused")
			}
			return
		}
		got, err := decode(im, 4096+int64(step), int64(len(want)))
		if intact && (err != nil || !bytes.Equal(got, want)) {
			t.Fatalf("wrong bytes, error %v", err)
		}
		for _, tensor := range m.tensors {
			_, packed := packedAs(tensor)
			if end := tensor.Offset + tensor.Bytes; err == nil && !packed && !bytes.Equal(got[tensor.Offset:end], data[tensor.Offset:end]) {
				t.Fatalf("the segment spoiled the %s tensor, which it does not hold", tensor.DType)
			}
		}
	})
}
