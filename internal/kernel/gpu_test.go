package kernel

import (
	"bytes"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

const gpuRoom = 64 << 20

// gpu is a real device, with a stream and some memory on each side of the link.
type gpu struct {
	*cuda.Context
	stream, memory uintptr
	host           []byte
}

func openGPU(t testing.TB, room int64) gpu {
	driver, err := cuda.Load(cuda.Library)
	if err != nil {
		t.Skip(err)
	}
	var g gpu
	g.Context, err = driver.Open(0)
	undo := func(f func() error) {
		t.Helper()
		must(t, err)
		t.Cleanup(func() { must(t, f()) })
	}
	undo(func() error { return g.Close() })
	g.stream, err = g.NewStream()
	undo(func() error { return g.DestroyStream(g.stream) })
	g.memory, err = g.Reserve(room, 2<<20)
	undo(func() error { return g.Unreserve(g.memory, room) })
	physical, err := g.Create(room)
	undo(func() error { return g.Destroy(physical) })
	err = g.Map(g.memory, room, physical)
	undo(func() error { return g.Unmap(g.memory, room) })
	g.host, err = unix.Mmap(-1, 0, int(room), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	undo(func() error { return unix.Munmap(g.host) })
	return g
}

func (g gpu) write(t testing.TB, at uintptr, data []byte) {
	must(t, g.Upload(g.stream, at, g.host[:copy(g.host, data)]))
	must(t, g.Sync(g.stream))
}

func (g gpu) read(t *testing.T, n int) []byte {
	must(t, g.Download(g.stream, g.host[:n], g.memory))
	must(t, g.Sync(g.stream))
	return g.host[:n]
}

func (g gpu) nvrtc(t *testing.T) *nvrtc.Library {
	library, err := nvrtc.Find(needOf(g.Context))
	if err != nil {
		t.Skip(err)
	}
	return library
}

func TestGPURunsACompiledKernel(t *testing.T) {
	g := openGPU(t, gpuRoom)
	r := newRig(t, t.TempDir(), g.nvrtc(t))
	r.cache.device, r.tools.arch = g, g.Capability
	p := nvrtc.Program{Name: "count", MaxRegisters: 32, Flags: []string{"-DSTEP=3"}, Source: `
		extern "C" __global__ void count(unsigned char *out) { out[threadIdx.x] = STEP * threadIdx.x; }`}
	must(t, r.tools.folder.store(t.Context(), r.tools.key(p), []byte("not a CUBIN")))

	h := r.hold(p)
	r.counted(counts{misses: 1, persistentErrors: 1})
	must(t, g.Launch(g.stream, h.function, 1, 4, uint64(g.memory)))
	equal(t, "output", [4]byte(g.read(t, 4)), [4]byte{0, 3, 6, 9})
	occupancy, err := g.Occupancy(h.function, 256)
	must(t, err)
	equal(t, "occupancy", occupancy, 1)
	must(t, h.release())
}

func TestGPUDecodes(t *testing.T) {
	dir, cases := t.TempDir(), codectest.Cases()
	for _, test := range []struct {
		name, origin string
		misses       uint64
	}{{"compiled", "NVRTC", 1}, {"cached", "NVRTC", 0}, {"embedded", "embedded PTX", 0}} {
		t.Run(test.name, func(t *testing.T) {
			g, c := openGPU(t, gpuRoom), stats.New(nil)
			if test.origin == "NVRTC" {
				g.nvrtc(t)
			} else {
				t.Setenv(nvrtc.Env, "off")
			}
			start := time.Now()
			d, err := NewDecoder(t.Context(), g.Context, nvme.NewCache(nvme.CacheOptions{Dir: dir}, c), c)
			must(t, err)
			t.Logf("%s, in %v, with occupancy %v", d.Origin, time.Since(start), d.occupancy)
			equal(t, "from "+test.origin, strings.HasPrefix(d.Origin, test.origin), true)

			parcel := g.memory + gpuRoom/2
			for _, each := range cases {
				g.write(t, g.memory, bytes.Repeat([]byte{codectest.Untouched}, len(each.Want)))
				g.write(t, parcel, each.Parcel)
				must(t, d.Launch(g.stream, g.memory, parcel, each.Pieces, int64(len(each.Want)/2)))
				equal(t, each.Name+" is exact", bytes.Equal(g.read(t, len(each.Want)), each.Want), true)
			}
			must(t, d.Close())
			s := c.Snapshot()
			equal(t, "compilations", s.KernelCacheMisses, test.misses)
			equal(t, "launches of known occupancy", s.OccupancyMeasured, s.KernelLaunches)
		})
	}
}
