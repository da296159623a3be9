package tiered_test

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/internal/probe"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// A diskJob is some of a store's work with files, as steps that may each be tried again.
type diskJob struct {
	name    string
	fixture func(t *testing.T) *fixture
	opts    tiered.Options
	steps   func(r *rig, f *fixture) []func() error
}

var (
	readJob = diskJob{
		name:    "read",
		fixture: func(t *testing.T) *fixture { return evenLayers(t, 2, 2*unit) },
		// The first pass finds the file cold, and the second cached.
		steps: func(r *rig, f *fixture) []func() error {
			noError(r.t, probe.Evict(f.path))
			warm := func() error { _, err := os.ReadFile(f.path); return err }
			unload := func() error { return r.model.Unload(r.t.Context()) }
			return []func() error{r.loading(f), r.tryAll, unload, warm, r.loading(f), r.tryAll, unload}
		},
	}
	packJob = diskJob{
		name:    "pack",
		fixture: func(t *testing.T) *fixture { return gaussian(t, 1, unit) },
		opts:    tiered.Options{Pack: true},
		steps: func(r *rig, f *fixture) []func() error {
			return []func() error{r.loading(f), func() error { return r.model.Pack(r.t.Context(), nil) }, r.tryAll}
		},
	}
	// publishJob has room for one key, so its second evicts its first.
	publishJob = diskJob{
		name:    "publish",
		fixture: func(t *testing.T) *fixture { return evenLayers(t, 2, unit) },
		opts:    tiered.Options{CacheSize: 3 * unit},
		steps: func(r *rig, f *fixture) []func() error {
			ctx := r.t.Context()
			publishing := func(key string) func() error {
				return func() error {
					m, err := r.consumer.Publish(ctx, key, f.weights()...)
					if err != nil {
						return err
					}
					return m.Unload(ctx)
				}
			}
			find := func() (err error) {
				r.fixture = f
				r.model, err = r.store.Find(ctx, "second", tiered.LoadOptions{})
				return err
			}
			return []func() error{publishing("first"), publishing("second"), find, r.tryAll}
		},
	}
	pullJob = diskJob{
		name:    "pull",
		fixture: func(t *testing.T) *fixture { f, _ := onHub(t); return f },
		steps: func(r *rig, f *fixture) []func() error {
			return []func() error{r.loading(f), func() error { return r.model.Pull(r.t.Context(), nil) }, r.tryAll}
		},
	}
	// streamJob reads a remote model with no pull, so that a read checks its hash.
	streamJob = diskJob{
		name:    "stream",
		fixture: pullJob.fixture,
		steps:   func(r *rig, f *fixture) []func() error { return []func() error{r.loading(f), r.tryAll} },
	}
)

// onHub returns a model of two pieces on a hub, and the proxies through which all its requests go.
func onHub(t *testing.T) (*fixture, []*origintest.Proxy) {
	f := evenLayers(t, 3, unit)
	data, err := os.ReadFile(f.path)
	noError(t, err)
	hub := origintest.NewHub(t, nil)
	api, files := origintest.NewProxy(t, hub.URL, origintest.Weather{}), origintest.NewProxy(t, hub.FilesURL, origintest.Weather{})
	hub.FilesURL, f.path = files.URL, origintest.Model
	hub.Commit(map[string][]byte{"model.safetensors": data, "config.json": []byte("{}")})
	t.Setenv("HF_ENDPOINT", api.URL)
	return f, []*origintest.Proxy{api, files}
}

// begin opens a store on a cache folder. When the test ends, no file of the job may still be open or mapped.
func (j diskJob) begin(t *testing.T, f *fixture, cache string) (*rig, []func() error) {
	t.Helper()
	opts := j.opts
	opts.Backend, opts.VRAM, opts.RAM, opts.CacheDir = newSim(t, vram.SimOptions{}), ampleRAM, ampleRAM, cache
	t.Cleanup(func() {
		// A wait for a lock that was given up keeps its descriptor until the kernel ends it.
		for deadline := time.Now().Add(10 * time.Second); ; runtime.Gosched() {
			if held := filesHeld(t, cache+"/", f.path); len(held) == 0 {
				return
			} else if time.Now().After(deadline) {
				t.Fatalf("held after Close: %q", held)
			}
		}
	})
	r := newRig(t, evenLayers(t, 1, 1), opts)
	noError(t, r.model.Unload(t.Context()))
	return r, j.steps(r, f)
}

// filesHeld returns the process's descriptors and mappings that have one of paths in their name.
func filesHeld(t *testing.T, paths ...string) []string {
	maps, err := os.ReadFile("/proc/self/maps")
	descriptors, globErr := filepath.Glob("/proc/self/fd/*")
	noError(t, errors.Join(err, globErr))
	held := strings.Split(string(maps), "\n")
	for _, fd := range descriptors {
		target, _ := os.Readlink(fd) // the listing's own is gone
		held = append(held, target)
	}
	return slices.DeleteFunc(held, func(name string) bool {
		return !slices.ContainsFunc(paths, func(path string) bool { return strings.Contains(name, path) })
	})
}

// finish does the whole job in a new store, with no fault, and leaves no draft behind.
func (j diskJob) finish(t *testing.T, f *fixture, cache string) {
	t.Helper()
	r, steps := j.begin(t, f, cache)
	for _, step := range steps {
		noError(t, step())
	}
	noError(t, r.store.Close())
	wantNoDrafts(t, cache)
}

// loading returns a step that makes f the rig's model, with a group for each tensor.
func (r *rig) loading(f *fixture) func() error {
	var groups []tiered.Group
	for _, tensor := range f.tensors {
		groups = append(groups, tiered.Group{Name: tensor.Name, Parts: []tiered.Part{{Tensor: tensor.Name}}})
	}
	return func() (err error) {
		r.fixture = f
		r.model, err = r.store.LoadWith(r.t.Context(), f.path, tiered.LoadOptions{Groups: groups})
		return err
	}
}

// tryAll is pass, but returns the first error.
func (r *rig) tryAll() error {
	for _, g := range r.model.Info().Groups {
		if err := r.try(r.t.Context(), g.Name); err != nil {
			return err
		}
	}
	return nil
}

func draftsIn(cache string) []string {
	drafts, _ := filepath.Glob(filepath.Join(cache, "*", "*.draft")) // the pattern is sound
	return drafts
}

func wantNoDrafts(t *testing.T, cache string) {
	t.Helper()
	if drafts := draftsIn(cache); len(drafts) > 0 {
		t.Errorf("left behind: %v", drafts)
	}
}
