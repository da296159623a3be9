package kernel

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errRejected = errors.New("the device rejects this image")

// fakeDevice loads any image that refuse lets through. Its kernels are the names that occur in the image.
type fakeDevice struct {
	refuse func(image []byte) error
	fail   error // of Occupancy and Launch

	mu       sync.Mutex
	loaded   map[uintptr][]byte
	loads    uintptr
	launches []string
}

func newDevice(t *testing.T) *fakeDevice {
	d := &fakeDevice{refuse: func([]byte) error { return nil }, loaded: map[uintptr][]byte{}}
	t.Cleanup(func() { equal(t, "modules left loaded", len(d.loaded), 0) })
	return d
}

func (d *fakeDevice) LoadModule(image []byte) (uintptr, error) {
	if err := d.refuse(image); err != nil {
		return 0, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.loads++
	d.loaded[d.loads] = image
	return d.loads, nil
}

func (d *fakeDevice) image(module uintptr) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.loaded[module]
}

func (d *fakeDevice) UnloadModule(module uintptr) error {
	if d.image(module) == nil {
		return errors.New("no such module")
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.loaded, module)
	return nil
}

func (d *fakeDevice) Function(module uintptr, name string) (uintptr, error) {
	if !bytes.Contains(d.image(module), []byte(name)) {
		return 0, errors.New("no such function")
	}
	return module, nil
}

func (d *fakeDevice) Occupancy(uintptr, uint32) (float64, error) { return 0.75, d.fail }

func (d *fakeDevice) Launch(stream, _ uintptr, blocks, threads uint32, args ...uint64) error {
	d.launches = append(d.launches, fmt.Sprint(stream, blocks, threads, args))
	return d.fail
}

// fakeCompiler gives a program's source as its code, after calling before.
type fakeCompiler struct {
	version string
	before  func(nvrtc.Program) error
}

func (f fakeCompiler) Version() string { return f.version }

func (f fakeCompiler) CUBIN(p nvrtc.Program, _ int) ([]byte, error) {
	if f.before != nil {
		if err := f.before(p); err != nil {
			return nil, err
		}
	}
	return []byte(p.Source), nil
}

const codeSize = 100

// program returns one that fakeCompiler makes codeSize bytes of.
func program(name string) nvrtc.Program {
	return nvrtc.Program{Name: name, Source: fmt.Sprintf("%*s", codeSize, name)}
}

// rig is what one store has, but for the cache folder, which rigs may share.
type rig struct {
	*testing.T
	device   *fakeDevice
	counters *stats.Counters
	tools    toolchain
	cache    *cache
}

func newRig(t *testing.T, dir string, with compiler) *rig {
	r := &rig{T: t, device: newDevice(t), counters: stats.New(nil)}
	account := &r.counters.KernelCache
	r.tools = toolchain{with, 90, folder{nvme.NewCache(nvme.CacheOptions{Dir: dir}, r.counters), account}}
	r.cache = newCache(r.device, account)
	t.Cleanup(func() {
		must(t, r.cache.close())
		equal(t, "bytes left", account.Bytes.Used(), 0)
		equal(t, "entries left", account.Entries.Load(), 0)
	})
	return r
}

func (r *rig) get(p nvrtc.Program) (handle, error) { return r.cache.compiled(r.Context(), r.tools, p) }

func (r *rig) hold(p nvrtc.Program) handle {
	r.Helper()
	h, err := r.get(p)
	must(r.T, err)
	return h
}

// use gets and releases each program.
func (r *rig) use(programs ...nvrtc.Program) {
	r.Helper()
	for _, p := range programs {
		must(r.T, r.hold(p).release())
	}
}

func (r *rig) decoder() (*Decoder, error) {
	return newDecoder(r.Context(), r.device, r.counters, func() (toolchain, error) {
		if r.tools.compiler == nil {
			return toolchain{}, nvrtc.ErrNotFound
		}
		return r.tools, nil
	})
}

type counts struct{ hits, persistentHits, misses, persistentErrors, evictions uint64 }

func (r *rig) counted(want counts) {
	r.Helper()
	s := r.counters.Snapshot()
	equal(r.T, "counts", counts{
		s.KernelCacheHits, s.KernelCachePersistentHits, s.KernelCacheMisses, s.KernelCachePersistentErrors, s.KernelCacheEvictions,
	}, want)
}

func artifacts(t *testing.T, dir string) []string {
	entries, err := os.ReadDir(dir)
	must(t, err)
	var paths []string
	for _, e := range entries {
		paths = append(paths, filepath.Join(dir, e.Name()))
	}
	return slices.DeleteFunc(paths, func(path string) bool { return filepath.Ext(path) != ".entry" })
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got the error %v, want %v", err, want)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}
