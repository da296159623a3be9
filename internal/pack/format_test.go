package pack

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/nvme"
)

// fixture returns a copy of a cache folder in testdata.
func fixture(t *testing.T, name string) *nvme.Cache {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/"+name)); err != nil {
		t.Fatal(err)
	}
	return cacheIn(dir, 0)
}

// everyDType is the model of testdata/v1-mixed and testdata/v2, whose files must never change. The first was written
// by the release that packed only BF16. Each dtype has a whole frame that uses every level, a short one, and a plain one.
func everyDType() *model {
	m := new(model)
	for _, plain := range []bool{false, true} {
		for _, d := range []struct {
			name                  string
			width, mantissa, span int
		}{{"F32", 4, 23, 256}, {"BF16", 2, 7, 256}, {"F8_E4M3", 1, 3, 16}, {"F16", 2, 10, 32}} {
			var raw []byte
			n := codec.FrameSize/d.width + 1001
			if plain {
				n = minTensor/d.width + 1
			}
			for i := range uint32(n) {
				v := i * 2654435761
				if v = (v ^ v>>15) * 2246822519; !plain {
					exponent := uint32(d.span) - 1 - v>>8%3 - v>>12%5/4*(v>>16%12)
					v = v&^(uint32(d.span-1)<<d.mantissa) | exponent<<d.mantissa
				}
				raw = le.AppendUint32(raw, v)[:len(raw)+d.width]
			}
			m.add(0, d.name, raw)
		}
	}
	return m
}

func (m *model) checkFirstFile(t *testing.T, s *Set) *Image {
	t.Helper()
	im, want := s.Image(m.whole(0), 1<<20), m.files[0].data
	if im == nil {
		t.Fatal("there is no image")
	}
	if got, err := decode(im, 1<<20, int64(len(want))); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("wrong bytes, error %v", err)
	}
	return im
}

func TestFormatVersion2(t *testing.T) {
	m := everyDType()
	s := m.open(t, fixture(t, "v2"))
	if m.checkFirstFile(t, s); !s.Complete() || m.bytesRead() > 0 {
		t.Errorf("complete: %t, and %d bytes came from the file", s.Complete(), m.bytesRead())
	}
}

func TestAFolderOfVersion1IsUsedAndOnlyAddedTo(t *testing.T) {
	m := everyDType()
	var others int64
	for _, tensor := range m.tensors {
		if tensor.DType != "BF16" {
			others += tensor.Bytes
		}
	}
	s := m.open(t, fixture(t, "v1-mixed"))
	if im := m.checkFirstFile(t, s); !im.Partial || m.bytesRead() != others {
		t.Errorf("partial: %t; %d bytes came from the file, and other dtypes have %d", im.Partial, m.bytesRead(), others)
	}
	if _, err := s.Pack(t.Context(), PackOptions{}); err != nil || m.checkFirstFile(t, s).Partial || m.bytesRead() != 2*others {
		t.Errorf("packing read %d bytes, and other dtypes have %d; error %v", m.bytesRead()-others, others, err)
	}
}

// A release that knows only version 1 takes whatever has one of its keys for BF16.
func TestWhatHasAKeyOfVersion1IsAsVersion1WroteIt(t *testing.T) {
	m := everyDType()
	released, shared := m.open(t, fixture(t, "v1-mixed")), 0
	payload := func(seg *segment) []byte {
		h := seg.held.Load()
		if h == nil {
			t.Fatalf("version 1 has no %s", seg.key)
		}
		data := make([]byte, h.Size())
		if err := h.Read(nvme.Span{Dst: data}); err != nil {
			t.Fatal(err)
		}
		return data
	}
	for i, seg := range m.packed(t, cacheIn(t.TempDir(), 0)).segments {
		if !strings.HasPrefix(seg.key, "v1/") {
			continue
		}
		if shared++; !bytes.Equal(payload(seg), payload(released.segments[i])) {
			t.Errorf("%s differs", seg.key)
		}
	}
	if shared != 1 {
		t.Errorf("%d segments have such a key", shared)
	}
}
