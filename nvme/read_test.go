package nvme

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	diskprobe "github.com/tierstore/tierstore/internal/probe"
)

func TestRandomSpansAreExactAndStayInBounds(t *testing.T) {
	const size, guard = 3*mib + 1, 0xa5
	kernels := map[string]func() kernel{
		"real":   func() kernel { return linux{} },
		"cached": func() kernel { return &fakeKernel{cachedShare: 1} },
		"cold":   func() kernel { return &fakeKernel{} },
		"short and interrupted": func() kernel {
			return &fakeKernel{maxRead: 5*sector + 7, script: func(call string, nth int) error {
				if nth%2 == 0 && (call == "pread" || call == "preadv" || call == "fstat") {
					return unix.EINTR
				}
				return nil
			}}
		},
	}
	for name, sys := range kernels {
		for _, mode := range []Mode{Auto, NoMap, Buffered} {
			t.Run(fmt.Sprintf("%s/mode %d", name, mode), func(t *testing.T) {
				f := newFixture(t, sys(), mode, size)
				must(t, diskprobe.Evict(f.Name()))
				rng := rand.New(rand.NewPCG(1, uint64(mode)))
				for range 60 {
					s, n := randomSpan(rng, size)
					skew := rng.Int64N(2*sector) + 1
					mem := bytes.Repeat([]byte{guard}, int(skew+n+2*sector))
					s.Dst = mem[skew : skew+n]
					f.check(t, s)
					for _, outside := range [][]byte{mem[:skew], mem[skew+n:]} {
						if bytes.Count(outside, []byte{guard}) != len(outside) {
							t.Fatalf("%d bytes at %d: wrote outside the destination", n, s.Off)
						}
					}
				}
				f.check(t, f.whole())
				if n := f.counters.NVMeLoads.Load(); n != 61 {
					t.Errorf("counted %d loads, want 61", n)
				}
				if name != "real" && f.counters.DirectFallbacks.Load() != 0 {
					t.Error("gave up on direct I/O")
				}
			})
		}
	}
}

// randomSpan returns a span without its memory. A third end with the file.
func randomSpan(rng *rand.Rand, size int64) (s Span, n int64) {
	n = rng.Int64N(1 << (10 + rng.IntN(11)))
	length := n
	if rng.IntN(3) == 0 {
		s.Run = 1 + rng.Int64N(1<<rng.IntN(18))
		s.Stride = s.Run + rng.Int64N(1<<rng.IntN(18))
		runs := 1 + rng.Int64N(min(size/s.Stride, 2000))
		n, length = runs*s.Run, (runs-1)*s.Stride+s.Run
	}
	if s.Off = size - length; rng.IntN(3) > 0 {
		s.Off = rng.Int64N(s.Off + 1)
	}
	return s, n
}

func TestDirectReadTakesOneCallAtEveryAlignment(t *testing.T) {
	k := &fakeKernel{}
	f := newFixture(t, k, Auto, 2*minDirect)
	mem := alignedInterior(make([]byte, 2*minDirect))
	edges := []int{0, 1, sector - 1}
	for _, skew := range edges {
		for _, off := range edges {
			for _, extra := range append(edges, sector-2) {
				f.check(t, Span{Dst: mem[skew:][:minDirect+extra], Off: int64(off)})
			}
		}
	}
	if k.calls["preadv"] != 36 || k.calls["pread"] != 0 {
		t.Errorf("36 reads made the calls %v", k.calls)
	}
}

func TestPathTaken(t *testing.T) {
	const n = 256<<10 + 1
	var (
		mapped   = delivered{mapped: 2 * n}
		direct   = delivered{direct: 2 * n}
		buffered = delivered{buffered: 2 * n}
		fellBack = delivered{buffered: 2 * n, fallbacks: 1}
	)
	for name, c := range map[string]struct {
		mode Mode
		k    *fakeKernel
		want delivered
	}{
		"cached":             {Auto, &fakeKernel{cachedShare: 1}, mapped},
		"mostly cached":      {Auto, &fakeKernel{cachedShare: 0.9}, buffered},
		"hardly cached":      {Auto, &fakeKernel{cachedShare: 0.1}, direct},
		"NoMap, cached":      {NoMap, &fakeKernel{cachedShare: 1}, buffered},
		"NoMap, cold":        {NoMap, &fakeKernel{}, direct},
		"Buffered, cold":     {Buffered, &fakeKernel{}, buffered},
		"NFS, cached":        {Auto, &fakeKernel{cachedShare: 1, magic: unix.NFS_SUPER_MAGIC}, buffered},
		"statfs fails":       {Auto, &fakeKernel{cachedShare: 1, script: failing(unix.EIO, "statfs")}, buffered},
		"mmap fails":         {Auto, &fakeKernel{cachedShare: 1, script: failing(unix.ENOMEM, "mmap")}, buffered},
		"populate unknown":   {Auto, &fakeKernel{cachedShare: 1, script: failing(unix.EINVAL, "populate")}, mapped},
		"populate fails":     {Auto, &fakeKernel{cachedShare: 1, script: failing(unix.EFAULT, "populate")}, buffered},
		"fadvise fails":      {Auto, &fakeKernel{script: failing(unix.ENOSYS, "fadvise")}, direct},
		"no cachestat":       {Auto, &fakeKernel{script: failing(unix.ENOSYS, "cachestat", "preadNoWait")}, direct},
		"mincore lies":       {Auto, &fakeKernel{mincoreLies: true, script: failing(unix.EPERM, "cachestat")}, direct},
		"mincore fails":      {Auto, &fakeKernel{script: failing(unix.EPERM, "cachestat", "mincore")}, direct},
		"nothing can tell":   {Auto, &fakeKernel{script: failing(unix.ENOTSUP, "cachestat", "mincore", "preadNoWait")}, mapped},
		"direct open fails":  {Auto, &fakeKernel{script: failing(unix.EINVAL, "openDirect")}, fellBack},
		"direct read fails":  {Auto, &fakeKernel{script: failing(unix.EINVAL, "preadv")}, fellBack},
		"direct read stalls": {Auto, &fakeKernel{maxRead: 100}, fellBack},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, c.k, c.mode, n)
			f.check(t, f.whole())
			f.check(t, f.whole())
			f.wantDelivered(t, c.want)
		})
	}
}

func TestOverlayIsNotAskedByCachestat(t *testing.T) {
	k := &fakeKernel{cachedShare: 1, magic: unix.OVERLAYFS_SUPER_MAGIC}
	f := newFixture(t, k, Auto, mib)
	f.check(t, f.whole())
	f.wantDelivered(t, delivered{mapped: mib})
	if k.calls["cachestat"] != 0 {
		t.Errorf("made the calls %v", k.calls)
	}
}

func TestRealProbesTellColdFromCached(t *testing.T) {
	for _, p := range []probe{byCachestat, byMincore, bySampling} {
		t.Run(fmt.Sprint("probe ", p), func(t *testing.T) {
			f := newFixture(t, linux{}, NoMap, 8*mib)
			f.prepared.Do(f.prepare)
			f.probe = p
			all := extent{1, f.Size()}
			if got := f.residency(all); got != cached {
				t.Errorf("a file just written has residency %d", got)
			}
			must(t, diskprobe.Evict(f.Name()))
			if pages, _ := f.sys.mincore(f.mapping); pages > 0 || errors.Is(f.sys.preadNoWait(f.fd, 0), unix.ENOTSUP) {
				t.Skip("this filesystem keeps its pages, or cannot tell")
			}
			_, err := f.ReadAt(make([]byte, 100<<10), 0)
			must(t, err)
			// A fast disk can answer a sample before the kernel gives up on it.
			for range 20 {
				if f.residency(all) == cold {
					return
				}
			}
			t.Error("an evicted file is not cold after its header was read")
		})
	}
}

func TestColdScatteredSpansArePrefetchedTogether(t *testing.T) {
	var tiny []Span
	for i := range int64(500) {
		tiny = append(tiny, Span{Dst: make([]byte, 200), Off: i * 256})
	}
	for name, c := range map[string]struct {
		spans    []Span
		requests int
	}{
		"tiny neighbours": {tiny, 1},
		"far apart":       {[]Span{{Dst: make([]byte, 9), Off: mib}, {Dst: make([]byte, 9), Off: 1}}, 2},
		"close runs":      {[]Span{{Dst: make([]byte, 64*2048), Run: 2048, Stride: 16 << 10}}, mib / prefetchStep},
		"distant runs":    {[]Span{{Dst: make([]byte, 3*16), Run: 16, Stride: mib / 2}}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			k := &fakeKernel{}
			k.script = func(call string, _ int) error {
				if call == "pread" && k.calls["willNeed"] != c.requests {
					return fmt.Errorf("read after %d prefetches, want %d", k.calls["willNeed"], c.requests)
				}
				return nil
			}
			newFixture(t, k, Auto, 2*mib).check(t, c.spans...)
			if k.calls["preadv"] != 0 || k.calls["cachestat"] > 3 {
				t.Errorf("made the calls %v", k.calls)
			}
		})
	}
}

func TestFailedReadNamesTheFileAndCanBeRetried(t *testing.T) {
	for _, calls := range [][]string{{"pread", "preadv"}, {"fstat"}} {
		k := &fakeKernel{}
		f := newFixture(t, k, Auto, mib)
		f.check(t, f.whole())
		k.script = failing(unix.EIO, calls...)
		if err := f.Read(f.whole()); !errors.Is(err, unix.EIO) || !strings.Contains(err.Error(), f.Name()) {
			t.Errorf("%v failing: got %v", calls, err)
		}
		k.script = nil
		f.check(t, f.whole())
		f.wantDelivered(t, delivered{direct: 2 * mib})
	}
}

func TestBadSpansAreRefused(t *testing.T) {
	f := newFixture(t, linux{}, Auto, 100)
	dst := make([]byte, 12)
	for _, c := range []struct {
		span Span
		want string
	}{
		{Span{dst, -1, 0, 0}, "outside"},
		{Span{dst, 89, 0, 0}, "outside"},
		{Span{dst, math.MaxInt64, 0, 0}, "outside"},
		{Span{dst, 0, -4, 4}, "whole number"},
		{Span{dst, 0, 5, 8}, "whole number"},
		{Span{dst, 0, 4, 3}, "overlap"},
		{Span{dst, 0, 4, -8}, "overlap"},
		{Span{dst, 1, 4, 48}, "outside"},
		{Span{dst, 0, 4, math.MaxInt64}, "outside"},
	} {
		if err := f.Read(c.span); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v, want %q", c.span, err, c.want)
		}
	}
	f.check(t, Span{dst, 0, 4, 48}, Span{nil, 100, 0, 0}, Span{nil, 0, 4, 8})
}

func TestReadDoesNotAllocate(t *testing.T) {
	for _, mode := range []Mode{Auto, NoMap, Buffered} {
		for _, evict := range []bool{false, true} {
			f := newFixture(t, linux{}, mode, mib)
			if evict {
				must(t, diskprobe.Evict(f.Name()))
			}
			dst := make([]byte, mib-1)
			if n := testing.AllocsPerRun(20, func() { must(t, f.Read(Span{Dst: dst, Off: 1})) }); n != 0 {
				t.Errorf("mode %d, evicted %v: %v allocations a Read", mode, evict, n)
			}
		}
	}
}

func TestWithCoresToSpareOnlyShortAndStridedReadsAreMapped(t *testing.T) {
	const size = 4 * minLarge
	f := newFixture(t, linux{}, Auto, size)
	f.spareCores = true
	f.check(t, f.whole())
	f.wantDelivered(t, delivered{buffered: size})
	f.check(t, Span{Dst: make([]byte, 100)}, Span{Dst: make([]byte, size/2), Run: 64, Stride: 128})
	f.wantDelivered(t, delivered{buffered: size, mapped: 100 + size/2})
}
