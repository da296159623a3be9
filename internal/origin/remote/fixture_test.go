package remote

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

const (
	mib     = 1 << 20
	weights = "model.safetensors"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError also checks that err holds no secret.
func wantError(t testing.TB, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "s3cret") {
		t.Fatalf("got %v; want %v, with %q and no secret", err, kind, words)
	}
}

// safetensors returns a file with layers from first on, each of one tensor.
func safetensors(t testing.TB, first, layers int, layerBytes int64) []byte {
	tensors := make([]synth.Tensor, layers)
	for i := range tensors {
		tensors[i] = synth.Tensor{Name: fmt.Sprintf("model.layers.%d.weight", first+i), DType: "U8", Shape: []int64{layerBytes}}
	}
	path := filepath.Join(t.TempDir(), weights)
	must(t, synth.Write(path, tensors, synth.Noise(uint64(first))))
	data, err := os.ReadFile(path)
	must(t, errors.Join(err, os.Remove(path)))
	return data
}

// rig is a hub with one file of weights, behind proxies, and an empty cache folder.
type rig struct {
	*origintest.Hub
	t          testing.TB
	api, files *origintest.Proxy
	data       []byte
	opts       Options
}

func newRig(t testing.TB, layers int, layerBytes int64) *rig {
	r := &rig{t: t, data: safetensors(t, 0, layers, layerBytes)}
	r.Hub = origintest.NewHub(t, nil)
	r.api, r.files = origintest.NewProxy(t, r.URL, origintest.Weather{}), origintest.NewProxy(t, r.FilesURL, origintest.Weather{})
	r.FilesURL = r.files.URL
	// The lock that this takes also orders the write above before the requests of other processes.
	r.Commit(map[string][]byte{weights: r.data, "config.json": []byte("{}"), "pytorch_model.bin": []byte("\x80\x02")})
	t.Setenv("HF_ENDPOINT", r.api.URL)
	r.opts = Options{Cache: nvme.CacheOptions{Dir: t.TempDir()}, Counters: stats.New(nil)}
	return r
}

// impatient shortens the stall timeout, and with it the backoff.
func (r *rig) impatient() { r.t.Setenv(origin.TimeoutVariable, "400ms") }

func (r *rig) tryOpen(url string) (*Model, error) {
	m, err := Open(r.t.Context(), url, r.opts)
	if err == nil {
		r.t.Cleanup(func() { closeAll(r.t, m) })
	}
	return m, err
}

func (r *rig) open() *Model {
	r.t.Helper()
	m, err := r.tryOpen(origintest.Model)
	must(r.t, err)
	return m
}

func closeAll(t testing.TB, m *Model) {
	for _, f := range m.Files {
		must(t, f.Close())
	}
}

func (r *rig) pull() error { return r.open().Pull(r.t.Context(), func(int64) {}) }

// readAll reads a file as the pipeline does. Wrong bytes fail the test at once.
func readAll(t testing.TB, f *File, want []byte) error {
	t.Helper()
	got := make([]byte, f.Size())
	readers, ctx := errgroup.WithContext(t.Context())
	readers.SetLimit(16)
	for off := 0; off < len(got) && ctx.Err() == nil; off += 2 * mib {
		readers.Go(func() error { return f.Read(nvme.Span{Dst: got[off:min(off+2*mib, len(got))], Off: int64(off)}) })
	}
	err := readers.Wait()
	if err == nil && !bytes.Equal(got, want) {
		t.Fatalf("%s gave wrong bytes", f.Name())
	}
	return err
}

func (r *rig) read() error { return readAll(r.t, r.open().Files[0], r.data) }

func (r *rig) folder() *nvme.Listing {
	listing, err := nvme.NewCache(r.opts.Cache, stats.New(nil)).List(r.t.Context())
	must(r.t, err)
	return listing
}

// pieces returns the paths of the pieces in the cache folder.
func (r *rig) pieces() (paths []string) {
	for _, e := range r.folder().Entries {
		if e.Kind == pieceKind {
			paths = append(paths, e.Path)
		}
	}
	return paths
}
