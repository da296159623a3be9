package kernel

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/nvrtc"
	"github.com/tierstore/tierstore/internal/nvrtc/nvrtctest"
)

func TestASecondProcessCompilesNothing(t *testing.T) {
	const inherited = "TIERSTORE_TEST_KERNELS"
	dir, want := os.Getenv(inherited), counts{persistentHits: 1}
	first := dir == ""
	if first {
		dir, want = t.TempDir(), counts{misses: 1}
	}
	r := newRig(t, dir, nvrtctest.Any(t))
	d, err := r.decoder()
	must(t, err)
	if !bytes.HasPrefix(r.device.image(d.kernel.function), []byte("\x7fELF")) {
		t.Errorf("what was loaded is no CUBIN, but from %s", d.Origin)
	}
	must(t, d.Close())
	r.counted(want)

	if first {
		t.Setenv(inherited, dir)
		out, err := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$").CombinedOutput()
		if err != nil || !bytes.Contains(out, []byte("--- PASS")) {
			t.Errorf("the second process: %v\n%s", err, out)
		}
	}
}

func TestStoresThatStartTogetherCompileOnce(t *testing.T) {
	dir := t.TempDir()
	var stores sync.WaitGroup
	var compilations sync.Mutex
	once := fakeCompiler{before: func(nvrtc.Program) error {
		equal(t, "the first compilation", compilations.TryLock(), true)
		return nil
	}}
	for range 4 {
		r := newRig(t, dir, once)
		stores.Go(func() { r.use(program("k")) })
	}
	stores.Wait()
}

func TestADamagedArtifactIsCompiledAgain(t *testing.T) {
	library := nvrtctest.Any(t)
	for name, damage := range map[string]func([]byte) []byte{
		"truncated": func(b []byte) []byte { return b[:len(b)/2] },
		"header":    func(b []byte) []byte { b[20]++; return b },
		"code":      func(b []byte) []byte { b[5000]++; return b },
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			newRig(t, dir, library).use(decodeProgram)
			path := artifacts(t, dir)[0]
			content, err := os.ReadFile(path)
			must(t, err)
			must(t, os.WriteFile(path, damage(content), 0o666))

			for _, want := range []counts{{misses: 1, persistentErrors: 1}, {persistentHits: 1}} {
				r := newRig(t, dir, library)
				r.use(decodeProgram)
				r.counted(want)
			}
		})
	}
}

func TestAnArtifactThatDoesNotLoad(t *testing.T) {
	full := &cuda.Error{Code: cuda.OutOfMemory}
	for name, test := range map[string]struct {
		loads []error // the last is the caller's too
		want  counts
		left  int
	}{
		"is replaced":                   {[]error{errRejected, nil}, counts{misses: 1, persistentErrors: 1}, 1},
		"is not replaced by one as bad": {[]error{errRejected, errRejected}, counts{misses: 1, persistentErrors: 1}, 0},
		"stays if the device is full":   {[]error{full}, counts{}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			newRig(t, dir, fakeCompiler{}).use(program("k"))

			r := newRig(t, dir, fakeCompiler{})
			var last error
			r.device.refuse = func([]byte) error {
				last, test.loads = test.loads[0], test.loads[1:]
				return last
			}
			h, err := r.get(program("k"))
			is(t, err, last)
			if err == nil {
				must(t, h.release())
			}
			r.counted(test.want)
			equal(t, "artifacts", len(artifacts(t, dir)), test.left)
		})
	}
}

func TestCodeWithoutTheKernelIsNotKept(t *testing.T) {
	dir := t.TempDir()
	_, err := newRig(t, dir, fakeCompiler{}).get(nvrtc.Program{Name: "a", Source: "b"})
	equal(t, "refused", err != nil, true)
	equal(t, "artifacts", len(artifacts(t, dir)), 0)
}

func TestAnUnwritableFolderFailsNoCaller(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(file, nil, 0o666))
	r := newRig(t, filepath.Join(file, "cache"), fakeCompiler{})
	r.use(program("k"), program("k"))
	r.counted(counts{hits: 1, misses: 1, persistentErrors: 1})
}
