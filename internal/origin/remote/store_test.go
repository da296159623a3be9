package remote_test

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/tiered"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// serve starts a hub with a model of 32 layers, and returns the proxies of the hub and of its files.
func serve(t testing.TB, layerBytes int64) (api, files *origintest.Proxy) {
	tensors := make([]synth.Tensor, 32)
	for i := range tensors {
		tensors[i] = synth.Tensor{Name: fmt.Sprintf("model.layers.%d.weight", i), DType: "U8", Shape: []int64{layerBytes}}
	}
	path := filepath.Join(t.TempDir(), "model.safetensors")
	must(t, synth.Write(path, tensors, synth.Noise(1)))
	data, err := os.ReadFile(path)
	must(t, errors.Join(err, os.Remove(path)))
	hub := origintest.NewHub(t, map[string][]byte{filepath.Base(path): data})
	api, files = origintest.NewProxy(t, hub.URL, origintest.Weather{}), origintest.NewProxy(t, hub.FilesURL, origintest.Weather{})
	hub.FilesURL = files.URL
	t.Setenv("HF_ENDPOINT", api.URL)
	return api, files
}

func openStore(t testing.TB, cacheDir string) *tiered.Store {
	store, err := tiered.Open(tiered.Options{Device: "none", RAM: 512 << 20, CacheDir: cacheDir})
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	return store
}

// Each of these would otherwise wait for an hour.
func TestUnloadAndCloseEndTransfers(t *testing.T) {
	t.Setenv(origin.TimeoutVariable, "1h")
	for _, name := range []string{"unload an acquire", "close a pull", "close a load"} {
		t.Run(name, func(t *testing.T) {
			api, files := serve(t, 64<<10)
			store := openStore(t, t.TempDir())
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			model, err := store.Load(ctx, origintest.Model)
			must(t, err)
			stalled, ended := make(chan struct{}), make(chan error)
			signal := sync.OnceFunc(func() { close(stalled) })
			silence := origintest.Weather{Fault: func(*http.Request) origintest.Fault { signal(); return origintest.Silence }}
			api.Set(silence)
			files.Set(silence)
			go func() {
				var err error
				switch name {
				case "unload an acquire":
					_, err = store.Consumer(0).Acquire(ctx, model, "layers.31")
				case "close a pull":
					err = model.Pull(ctx, nil)
				default:
					_, err = store.Load(ctx, origintest.Model)
				}
				ended <- err
			}()
			<-stalled
			want := tiered.ErrClosed
			if name == "unload an acquire" { // whose reads go on after it has given up
				cancel()
				want, err = context.Canceled, <-ended
				must(t, model.Unload(t.Context()))
			} else {
				must(t, store.Close())
				err = <-ended
			}
			if !errors.Is(err, want) {
				t.Errorf("got %v, want %v", err, want)
			}
		})
	}
}

func TestGPT2FromTheHub(t *testing.T) {
	// The SHA-256 of sorted lines "NAME SHA256\n", one for each tensor as the safetensors library reads it.
	const want = "701ca3ec01f5e9590e9ad536f8926c074684d41ec8c6bc199e9712bbf697988a"
	if testing.Short() {
		t.Skip("it downloads 548 MB")
	}
	origintest.Isolate(t)
	dir := t.TempDir()
	for _, offline := range []string{"", "1"} {
		t.Setenv("HF_HUB_OFFLINE", offline)
		store := openStore(t, dir)
		model, err := store.Load(t.Context(), "hf://openai-community/gpt2")
		if offline == "" && errors.Is(err, origin.ErrUnreachable) {
			t.Skipf("it needs the network: %v", err)
		}
		must(t, err)
		if got := digest(t, store, model); got != want {
			t.Errorf("offline %q: the tensors hash to %s", offline, got)
		}
		must(t, store.Close())
	}
}

func digest(t *testing.T, store *tiered.Store, model *tiered.Model) string {
	var lines [][]byte
	consumer, buf := store.Consumer(0), make([]byte, 1<<20)
	for _, group := range model.Info().Groups {
		lease, err := consumer.Acquire(t.Context(), model, group.Name)
		must(t, err)
		for tensor := range lease.Tensors() {
			hash := sha256.New()
			for off := int64(0); off < tensor.Bytes && err == nil; off += int64(len(buf)) {
				part := buf[:min(int64(len(buf)), tensor.Bytes-off)]
				err = lease.ReadAt(t.Context(), part, tensor, off)
				hash.Write(part)
			}
			lines = append(lines, fmt.Appendf(nil, "%s %x\n", tensor.Name, hash.Sum(nil)))
		}
		must(t, cmp.Or(lease.Release(), err))
	}
	slices.SortFunc(lines, bytes.Compare)
	return fmt.Sprintf("%x", sha256.Sum256(bytes.Join(lines, nil)))
}

// BenchmarkColdStart compares one stream with a pull, and with the first layer's
// lease during a pull, from an origin that is far away and caps each connection.
// All times include the listing and the header.
func BenchmarkColdStart(b *testing.B) {
	for _, c := range []struct{ modelMiB, megabytesPerSec int64 }{{512, 5}, {512, 10}, {1024, 10}, {2048, 10}} {
		b.Run(fmt.Sprintf("%dMiB,%dMBps", c.modelMiB, c.megabytesPerSec), func(b *testing.B) {
			api, files := serve(b, c.modelMiB<<20/32)
			for _, proxy := range []*origintest.Proxy{api, files} {
				proxy.Set(origintest.Weather{Latency: 30 * time.Millisecond, Rate: float64(c.megabytesPerSec) * 1e6})
			}
			stream := oneStream(b)
			var pull, first time.Duration
			for b.Loop() {
				pull, first = pull+coldStart(b, false), first+coldStart(b, true)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(stream.Seconds(), "stream-s")
			b.ReportMetric(pull.Seconds()/float64(b.N), "pull-s")
			b.ReportMetric(first.Seconds()/float64(b.N), "first-layer-s")
			b.ReportMetric(stream.Seconds()*float64(b.N)/pull.Seconds(), "speedup")
			b.ReportMetric(first.Seconds()/pull.Seconds(), "first-layer/pull")
		})
	}
}

// oneStream times the first 16th of the transfer, and scales that up.
func oneStream(b *testing.B) time.Duration {
	began := time.Now()
	hub, err := origin.Open(b.Context(), origintest.Model)
	must(b, err)
	objects, _, err := hub.List(b.Context())
	must(b, err)
	body, err := hub.Get(b.Context(), objects[0], 0, objects[0].Size)
	must(b, err)
	defer body.Close()
	flowing := time.Now()
	_, err = io.CopyN(io.Discard, body, objects[0].Size/16)
	must(b, err)
	return flowing.Sub(began) + 16*time.Since(flowing)
}

// coldStart pulls into an empty folder. It returns the time until the pull has
// ended or, if lease is set, until the first layer is leased while it goes on.
func coldStart(b *testing.B, lease bool) time.Duration {
	dir := b.TempDir()
	store := openStore(b, dir)
	defer func() { must(b, errors.Join(store.Close(), os.RemoveAll(dir))) }()
	began := time.Now()
	model, err := store.Load(b.Context(), origintest.Model)
	must(b, err)
	pulled := make(chan error, 1)
	go func() { pulled <- model.Pull(b.Context(), nil) }()
	if lease {
		layer, err := store.Consumer(0).Acquire(b.Context(), model, "layers.0")
		must(b, err)
		must(b, layer.Release())
	} else {
		must(b, <-pulled)
	}
	return time.Since(began)
}
