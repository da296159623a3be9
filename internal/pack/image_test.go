package pack

import (
	"bytes"
	"errors"
	"io"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

func drawRange(t *rapid.T, m *model) Range {
	r := Range{File: rapid.IntRange(0, 1).Draw(t, "file")}
	size := int64(len(m.files[r.File].data))
	g := &r.Region
	g.Offset = rapid.Int64Range(0, size-1).Draw(t, "offset")
	g.Run = rapid.Int64Range(1, min(size-g.Offset, 200_000)).Draw(t, "run")
	g.Stride = g.Run + rapid.Int64Range(0, 50_000).Draw(t, "gap")
	g.Rows = rapid.Int64Range(1, min(1+(size-g.Offset-g.Run)/g.Stride, 4)).Draw(t, "rows")
	r.Skip = rapid.Int64Range(0, g.Run*g.Rows).Draw(t, "skip")
	r.Len = g.Run*g.Rows - r.Skip - rapid.Int64Range(0, g.Run*g.Rows-r.Skip).Draw(t, "trim")
	return r
}

func TestImageDecodesToItsRanges(t *testing.T) {
	m := mixed()
	s := m.packed(t, cacheIn(t.TempDir(), 0))
	// These weights, across two segments, make up for whatever the drawn ranges lose.
	gainer := Range{Region: checkpoint.Region{Offset: 300_001, Run: 400_000, Stride: 450_000, Rows: 3}, Len: 1_200_000}
	rapid.Check(t, func(t *rapid.T) {
		ranges := append(rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Range { return drawRange(t, m) }), 0, 3).Draw(t, "ranges"), gainer)
		var want []byte
		for i, r := range ranges {
			want = append(want, make([]byte, i)...)
			ranges[i].Dst = uint64(len(want))
			var rows []byte
			for row := range r.Region.Rows {
				rows = append(rows, m.files[r.File].data[r.Region.Offset+row*r.Region.Stride:][:r.Region.Run]...)
			}
			want = append(want, rows[r.Skip:][:r.Len]...)
		}
		limit := rapid.Int64Range(minParcel, 2<<20).Draw(t, "limit")
		im := s.Image(ranges, limit)
		var end int64
		for _, p := range im.Parcels {
			if p.Off != end || p.Len%256 != 0 || p.Len > limit {
				t.Fatalf("parcel %+v follows %d", p, end)
			}
			end += p.Len
		}
		got, err := decode(im, rapid.Int64Range(30_000, 1<<20).Draw(t, "step"), int64(len(want)))
		if err != nil || !bytes.Equal(got, want) {
			t.Fatalf("wrong bytes, error %v", err)
		}
	})
}

func TestReadSetsEveryByteOfAnyRange(t *testing.T) {
	m := mixed()
	im := m.packed(t, cacheIn(t.TempDir(), 0)).Image(m.whole(1), minParcel)
	want, got := make([]byte, im.Len()), bytes.Repeat([]byte{0xff}, int(im.Len()))
	err := im.Read(want, 0)
	for off := int64(0); off < im.Len(); off += 37 {
		err = errors.Join(err, im.Read(got[off:min(off+37, im.Len())], off))
	}
	if err != nil || !bytes.Equal(got, want) {
		t.Errorf("reads disagree, error %v", err)
	}
	if im.Read(got, 1) == nil || im.Read(got, -1) == nil {
		t.Error("read outside the image")
	}
	if stored := im.set.segments[2].held.Load().Size() - im.set.segments[2].indexSize(); im.Stored() != stored {
		t.Errorf("Stored is %d, want %d", im.Stored(), stored)
	}
}

func TestParcelsAreOfAboutEqualSize(t *testing.T) {
	m := mixed()
	im := m.packed(t, cacheIn(t.TempDir(), 0)).Image(m.whole(0), 512<<10)
	for _, p := range im.Parcels {
		if off := p.Len - im.Len()/3; len(im.Parcels) != 3 || max(off, -off) > 16<<10 {
			t.Fatalf("parcels %+v", im.Parcels)
		}
	}
}

func TestNoImageWithoutGain(t *testing.T) {
	m := mixed()
	cache := cacheIn(t.TempDir(), 0)
	if m.open(t, cache).Image(m.whole(0), 1<<20) != nil {
		t.Error("an image of missing segments")
	}
	s := m.packed(t, cache)
	for name, region := range map[string]checkpoint.Region{
		"nothing":         {Rows: 1},
		"another dtype":   m.tensors[3].Whole(),
		"noise":           m.tensors[4].Whole(),
		"part of a frame": {Offset: 77, Run: 5000, Rows: 1},
		"columns":         {Offset: 200_000, Run: 4096, Stride: 8192, Rows: 100},
	} {
		if s.Image([]Range{{Region: region, Len: region.Run * region.Rows}}, 1<<20) != nil {
			t.Errorf("an image of %s", name)
		}
	}
}

func TestALittleOfAFrameTravelsPlain(t *testing.T) {
	m := ofEveryDType()
	weights, scales := m.tensors[3], m.tensors[7]
	ranges := []Range{{Region: weights.Whole(), Len: weights.Bytes}, {Region: scales.Whole(), Skip: 20_000, Len: 512, Dst: uint64(weights.Bytes)}}
	s := m.packed(t, cacheIn(t.TempDir(), 0))
	im, data := s.Image(ranges, 1<<20), m.files[0].data
	got, err := decode(im, 1<<20, weights.Bytes+512)
	if err != nil || !bytes.Equal(got, slices.Concat(data[weights.Offset:][:weights.Bytes], data[scales.Offset+20_000:][:512])) {
		t.Errorf("wrong bytes, error %v", err)
	}
	if more := im.Stored() - s.Image(ranges[:1], 1<<20).Stored(); more != 512 {
		t.Errorf("512 bytes of scales take %d", more)
	}
}

func TestDamagedSegmentIsLostAndPackedAgain(t *testing.T) {
	m := mixed()
	s := m.packed(t, cacheIn(t.TempDir(), 0))
	im, generation := s.Image(m.whole(0), 1<<20), s.Generation()
	f, err := os.OpenFile(s.segments[1].held.Load().Name(), os.O_WRONLY, 0)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := f.WriteAt([]byte("damage"), 10_000); errors.Join(err, f.Close()) != nil {
		t.Fatal(err)
	}

	dst := make([]byte, im.Len())
	if err := im.Read(dst, 0); !errors.Is(err, ErrLost) || errors.Is(err, nvme.ErrDamaged) {
		t.Fatalf("got %v", err)
	}
	if s.Generation() == generation || s.Report().MissingBytes != s.segments[1].bytes || s.Image(m.whole(0), 1<<20) != nil {
		t.Fatal("the segment is not counted missing")
	}
	if _, err := s.Pack(t.Context(), PackOptions{}); err != nil {
		t.Fatal(err)
	}
	if err := im.Read(dst, 0); !errors.Is(err, ErrLost) || !s.Complete() {
		t.Fatalf("the former image gave %v, and left the set complete: %t", err, s.Complete())
	}
	m.check(t, s)
}

func TestFailureOfTheModelsFileLosesNothing(t *testing.T) {
	m := mixed()
	s := m.packed(t, cacheIn(t.TempDir(), 0))
	im := s.Image(m.whole(0), 1<<20)
	m.files[0].fault = io.ErrUnexpectedEOF
	if err := im.Read(make([]byte, im.Len()), 0); !errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, ErrLost) || !s.Complete() {
		t.Errorf("got %v, complete: %t", err, s.Complete())
	}
}

func TestReadsThatMeetWhereAlignSaysShareFewBytes(t *testing.T) {
	m, counters := mixed(), stats.New(nil)
	im := m.packed(t, nvme.NewCache(nvme.CacheOptions{Dir: t.TempDir()}, counters)).Image(m.whole(0), largestParcel)
	bytesRead := func(cut int64) uint64 {
		before, dst := counters.Snapshot(), make([]byte, im.Len())
		if err := errors.Join(im.Read(dst[:cut], 0), im.Read(dst[cut:], cut)); err != nil {
			t.Fatal(err)
		}
		return counters.Snapshot().Sub(before).NVMeBytes
	}
	whole := bytesRead(0)
	var wasted, wastedAligned uint64 // the latter only by cuts that stop at a tensor's start
	for cut := int64(1); cut < im.Len(); cut += im.Len() / 50 {
		aligned := im.Align(cut)
		if aligned > cut || aligned <= cut-64<<10 {
			t.Errorf("a cut at %d moves to %d", cut, aligned)
		}
		wasted, wastedAligned = wasted+bytesRead(cut)-whole, wastedAligned+bytesRead(aligned)-whole
	}
	if wastedAligned >= wasted/10 {
		t.Errorf("%d bytes were read twice, against %d without aligning", wastedAligned, wasted)
	}
}
