package nvme

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/stats"
)

const mib = 1 << 20

// fakeKernel counts calls and fails those it is told to. It decides itself what
// is cached, and opens without O_DIRECT but enforces its alignment, so that
// tests take the same paths on every filesystem.
type fakeKernel struct {
	linux
	cachedShare float64
	magic       uint32
	mincoreLies bool
	maxRead     int

	mu     sync.Mutex
	calls  map[string]int
	script func(call string, nth int) error
}

func failing(err error, calls ...string) func(string, int) error {
	return func(call string, _ int) error {
		for _, c := range calls {
			if c == call {
				return err
			}
		}
		return nil
	}
}

func (k *fakeKernel) enter(call string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.calls == nil {
		k.calls = make(map[string]int)
	}
	k.calls[call]++
	if k.script == nil {
		return nil
	}
	return k.script(call, k.calls[call])
}

func (k *fakeKernel) pagesOf(n int64) int64 {
	return int64(k.cachedShare * float64((n+pageSize-1)/pageSize))
}

func (k *fakeKernel) open(path string, flag int) (*os.File, error) {
	call := "open"
	if flag == unix.O_DIRECT {
		call = "openDirect"
	}
	if err := k.enter(call); err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return k.linux.open(path, 0)
}

func (k *fakeKernel) fstat(fd int) (unix.Stat_t, error) {
	if err := k.enter("fstat"); err != nil {
		return unix.Stat_t{}, err
	}
	return k.linux.fstat(fd)
}

func (k *fakeKernel) filesystem(int) (uint32, error) { return k.magic, k.enter("statfs") }

func (k *fakeKernel) mmap(file *os.File, off, n int64) (mmap.MMap, error) {
	if err := k.enter("mmap"); err != nil {
		return nil, err
	}
	return k.linux.mmap(file, off, n)
}

func (k *fakeKernel) populate([]byte) error { return k.enter("populate") }

func (k *fakeKernel) fadvise(_ int, _, _ int64, advice int) error {
	if advice == unix.FADV_WILLNEED {
		return k.enter("willNeed")
	}
	return k.enter("fadvise")
}

func (k *fakeKernel) cachestat(_ int, _, n int64) (int64, error) {
	return k.pagesOf(n), k.enter("cachestat")
}

func (k *fakeKernel) mincore(mem []byte) (int64, error) {
	n, err := int64(len(mem)), k.enter("mincore")
	switch {
	case k.mincoreLies:
		return (n + pageSize - 1) / pageSize, err
	case n == pageSize: // the page past the end
		return 0, err
	}
	return k.pagesOf(n), err
}

func (k *fakeKernel) preadNoWait(int, int64) error {
	if err := k.enter("preadNoWait"); err != nil || k.cachedShare == 1 {
		return err
	}
	return unix.EAGAIN
}

func (k *fakeKernel) clip(b []byte) []byte {
	if k.maxRead > 0 {
		return b[:min(len(b), k.maxRead)]
	}
	return b
}

func (k *fakeKernel) pread(fd int, dst []byte, off int64) (int, error) {
	if err := k.enter("pread"); err != nil {
		return -1, err
	}
	return k.linux.pread(fd, k.clip(dst), off)
}

func (k *fakeKernel) preadv(fd int, first, second []byte, off int64) (int, error) {
	if err := k.enter("preadv"); err != nil {
		return -1, err
	}
	for _, b := range [][]byte{first, second} {
		if off%sector != 0 || len(b) > 0 && (len(b) < sector || len(alignedInterior(b)) != len(b)) {
			return -1, unix.EINVAL
		}
	}
	if k.maxRead > 0 && len(first) > 0 {
		first, second = k.clip(first), nil
	}
	return k.linux.preadv(fd, first, second, off)
}

// fixture is a file of random bytes, open through some kernel.
type fixture struct {
	*File
	data []byte
}

func writeRandom(t testing.TB, size int) (path string, data []byte) {
	t.Helper()
	path, data = filepath.Join(t.TempDir(), "weights"), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	must(t, os.WriteFile(path, data, 0o600))
	return path, data
}

func newFixture(t testing.TB, sys kernel, mode Mode, size int) fixture {
	t.Helper()
	path, data := writeRandom(t, size)
	f, err := open(sys, path, mode, stats.New(nil))
	must(t, err)
	t.Cleanup(func() { must(t, f.Close()) })
	f.spareCores = false // so that a read takes the same path on every machine
	return fixture{f, data}
}

func (f fixture) whole() Span { return Span{Dst: make([]byte, len(f.data))} }

// check reads the spans and compares them with the file.
func (f fixture) check(t testing.TB, spans ...Span) {
	t.Helper()
	must(t, f.Read(spans...))
	for _, s := range spans {
		var want []byte
		run := s.Run
		if run == 0 {
			run = s.len()
		}
		for off := s.Off; len(want) < len(s.Dst); off += s.Stride {
			want = append(want, f.data[off:off+run]...)
		}
		if !bytes.Equal(s.Dst, want) {
			t.Fatalf("wrong bytes: %d at %d, run %d, stride %d", len(s.Dst), s.Off, s.Run, s.Stride)
		}
	}
}

type delivered struct{ mapped, direct, buffered, fallbacks int64 }

func (f fixture) wantDelivered(t testing.TB, want delivered) {
	t.Helper()
	c := f.counters
	got := delivered{
		int64(c.NVMeMappedBytes.Load()), int64(c.NVMeDirectBytes.Load()),
		int64(c.NVMeBufferedBytes.Load()), int64(c.DirectFallbacks.Load()),
	}
	if got != want {
		t.Errorf("delivered %+v, want %+v", got, want)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
