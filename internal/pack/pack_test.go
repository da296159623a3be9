package pack

import (
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func (m *model) bytesRead() int64 { return m.files[0].read.Load() + m.files[1].read.Load() }

func TestReport(t *testing.T) {
	m := new(model).add(0, "BF16", codectest.Gaussian(1, 100_000)).add(0, "I32", noise(200_000))
	cache := cacheIn(t.TempDir(), 0)
	if r := m.open(t, cache).Report(); r.PackedBytes != 400_000 || r.MissingBytes != 200_000 {
		t.Errorf("before packing: %+v", r)
	}
	s := m.packed(t, cache)
	r, stored := s.Report(), s.segments[0].held.Load().Size()
	want := []DType{{"BF16", 200_000, stored}, {"I32", 200_000, 200_000}}
	if !slices.Equal(r.DTypes, want) || r.Bytes != 400_000 || r.PackedBytes != 200_000+stored || r.MissingBytes != 0 {
		t.Errorf("after packing: %+v", r)
	}
	if miss := estimate(m.tensors) - float64(r.PackedBytes)/float64(r.Bytes); miss < 0 || miss > 0.01 {
		t.Errorf("the estimate is off by %g", miss)
	}
	if share := estimate(nil); share != 1 {
		t.Errorf("the estimate for nothing is %g", share)
	}
}

func TestEachDTypeIsPackedAndReportedApart(t *testing.T) {
	m, cache := ofEveryDType(), cacheIn(t.TempDir(), 0)
	expected := m.open(t, cache).Share(m.whole(0))
	s := m.packed(t, cache)
	m.check(t, s)
	for _, d := range s.Report().DTypes {
		want := map[string]float64{"BF16": 0.67, "F8_E4M3": 0.84, "F16": 0.855, "F32": 0.835, "U8": 1}[d.Name]
		if share := float64(d.PackedBytes) / float64(d.Bytes); math.Abs(share-want) > 0.01 {
			t.Errorf("%s is reported at %.3f", d.Name, share)
		}
	}
	got := float64(s.Image(m.whole(0), 1<<20).Len()) / float64(len(m.files[0].data))
	if known := s.Share(m.whole(0)); math.Abs(expected-got) > 0.01 || math.Abs(known-got) > 0.003 {
		t.Errorf("the image has %.3f; expected %.3f before packing, and %.3f after", got, expected, known)
	}
}

func TestNoiseOfAnyDTypeStaysRaw(t *testing.T) {
	for _, d := range codec.Packed.DTypes {
		m := new(model).add(0, d.String(), noise(100_000))
		if s := m.packed(t, cacheIn(t.TempDir(), 0)); s.Image(m.whole(0), 1<<20) != nil || s.Share(m.whole(0)) != 1 {
			t.Errorf("%s: an image is made or forecast", d)
		}
	}
}

func TestNoiseHardlyGrows(t *testing.T) {
	for _, n := range []int{minTensor, minTensor + 2, 16<<10 + 2, 2 << 20} {
		r := new(model).add(0, "BF16", noise(n)).packed(t, cacheIn(t.TempDir(), 0)).Report()
		if growth := r.PackedBytes - r.Bytes; growth <= 0 || growth*1000 >= r.Bytes {
			t.Errorf("%d bytes grew by %d", n, growth)
		}
	}
}

func TestPackResumes(t *testing.T) {
	m, cache := mixed(), cacheIn(t.TempDir(), 0)
	s := m.open(t, cache)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err := s.Pack(ctx, PackOptions{Pause: func(context.Context) error {
		if s.Generation() > 0 {
			cancel()
		}
		return nil
	}})
	if !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}

	s = m.open(t, cache)
	missing, before := s.Report().MissingBytes, m.bytesRead()
	var told atomic.Int64
	if _, err := s.Pack(t.Context(), PackOptions{Progress: func(n int64) { told.Add(n) }}); err != nil {
		t.Fatal(err)
	}
	if read := m.bytesRead() - before; missing != s.segments[1].bytes+s.segments[2].bytes || read != missing || told.Load() != missing {
		t.Errorf("%d bytes were missing, %d read and %d told of", missing, read, told.Load())
	}
	m.check(t, s)
}

func TestPackersShareTheWork(t *testing.T) {
	m, dir := mixed(), t.TempDir()
	slow, quick := m.open(t, cacheIn(dir, 0)), m.open(t, cacheIn(dir, 0))
	missing := slow.Report().MissingBytes

	// The slow one holds the first segment until the quick one has begun the last.
	begun, resume := make(chan struct{}), make(chan struct{})
	begin, release := sync.OnceFunc(func() { close(begun) }), sync.OnceFunc(func() { close(resume) })
	done := make(chan error)
	go func() {
		_, err := slow.Pack(t.Context(), PackOptions{Pause: func(context.Context) error {
			begin()
			<-resume
			return nil
		}})
		done <- err
	}()
	<-begun
	_, err := quick.Pack(t.Context(), PackOptions{Progress: func(int64) {
		if quick.Generation() > 0 {
			release()
		}
	}})
	release()
	if err = errors.Join(err, <-done); err != nil || m.bytesRead() != missing {
		t.Fatalf("read %d bytes to pack %d, error %v", m.bytesRead(), missing, err)
	}
	m.check(t, slow)
	m.check(t, quick)
}

func TestSmallCacheKeepsWhatWasPacked(t *testing.T) {
	m := new(model).add(0, "BF16", codectest.Gaussian(1, testSegment))
	cache := cacheIn(t.TempDir(), testSegment*3/2)
	for range 2 {
		s := m.open(t, cache)
		r, err := s.Pack(t.Context(), PackOptions{})
		if !errors.Is(err, nvme.ErrCacheFull) || !strings.Contains(err.Error(), "is left to pack") {
			t.Fatalf("got %v", err)
		}
		if r.MissingBytes != testSegment || m.bytesRead() != testSegment {
			t.Fatalf("%d bytes are missing, and %d were read", r.MissingBytes, m.bytesRead())
		}
		s.Close()
	}
}

func TestFailuresLeaveNothing(t *testing.T) {
	failure := errors.New("failure")
	for name, c := range map[string]struct {
		spoil func(*Set, *PackOptions)
		want  error
	}{
		"read":   {func(s *Set, _ *PackOptions) { s.files[0].(*memFile).fault = failure }, failure},
		"pause":  {func(_ *Set, o *PackOptions) { o.Pause = func(context.Context) error { return failure } }, failure},
		"folder": {func(s *Set, _ *PackOptions) { s.cache = cacheIn(filepath.Join(os.DevNull, "cache"), 0) }, nvme.ErrCacheUnwritable},
	} {
		cache := cacheIn(t.TempDir(), 0)
		s, opts := mixed().open(t, cache), PackOptions{Workers: 2}
		c.spoil(s, &opts)
		if _, err := s.Pack(t.Context(), opts); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v", name, err)
		}
		if list, err := cache.List(t.Context()); err != nil || len(list.Entries) > 0 || list.DraftBytes > 0 {
			t.Errorf("%s: left %+v, error %v", name, list, err)
		}
	}
}

func TestChangedFileIsMissing(t *testing.T) {
	m, cache := mixed(), cacheIn(t.TempDir(), 0)
	s := m.packed(t, cache)
	m.files[1].data[0]++
	if r := m.open(t, cache).Report(); r.MissingBytes != s.segments[2].bytes {
		t.Errorf("%d bytes are missing", r.MissingBytes)
	}
}

func TestBadIndexIsMissing(t *testing.T) {
	m := new(model).add(0, "BF16", codectest.Gaussian(1, 8192))
	for _, c := range []struct{ data, stored int }{{-1, 0}, {0, 0}, {16, 16}, {11_000, 11_000}, {16_400, 16_400}, {11_008, 11_024}} {
		cache := cacheIn(t.TempDir(), 0)
		payload := le.AppendUint16(make([]byte, c.data+1), uint16(c.stored))[1:]
		draft, err := cache.Create(t.Context(), kind, m.open(t, cache).segments[0].key, int64(len(payload)))
		if err != nil {
			t.Fatal(err)
		}
		_, writeErr := draft.WriteAt(payload, 0)
		entry, err := draft.Commit(t.Context(), int64(len(payload)))
		if err = errors.Join(writeErr, err); err != nil {
			t.Fatal(err)
		}
		entry.Close()
		if m.open(t, cache).Complete() {
			t.Errorf("accepted %+v", c)
		}
		if r := m.packed(t, cache).Report(); r.PackedBytes >= r.Bytes {
			t.Errorf("%+v was not replaced", c)
		}
	}
}

// version1 is the model in testdata/v1, whose files must never change. It has
// a whole frame that uses every level, a short one, and a plain one.
func version1() *model {
	m := new(model)
	for file, n := range []int{8192 + 1001, 2049} {
		var raw []byte
		for i := range uint32(n) {
			v := i * 2654435761 >> 13
			if file == 0 {
				v = v&0x807f | (110+v%7+v%5*(v%3)*(v%2))<<7
			}
			raw = le.AppendUint16(raw, uint16(v))
		}
		m.add(0, "BF16", raw)
	}
	return m
}

func TestFormatVersion1(t *testing.T) {
	m, dir := version1(), t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v1")); err != nil {
		t.Fatal(err)
	}
	s := m.open(t, cacheIn(dir, 0))
	if !s.Complete() {
		t.Fatal("the segment was not found")
	}
	want := m.files[0].data
	if got, err := decode(s.Image(m.whole(0), 1<<20), 1<<20, int64(len(want))); err != nil || !slices.Equal(got, want) || m.bytesRead() > 0 {
		t.Errorf("wrong bytes, or not from the segment; error %v", err)
	}
}

func TestPackOutlivesTheCacheFolder(t *testing.T) {
	m, dir := mixed(), t.TempDir()
	s := m.open(t, cacheIn(dir, 0))
	_, err := s.Pack(t.Context(), PackOptions{Workers: 1, Pause: func(context.Context) error { return os.RemoveAll(dir) }})
	if err != nil || !s.Complete() {
		t.Fatalf("complete: %t, after %v", s.Complete(), err)
	}
	m.check(t, s)
}
