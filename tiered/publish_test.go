package tiered_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"testing"
	"time"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func (f *fixture) weights() (weights []tiered.Weight) {
	for _, t := range f.tensors {
		weights = append(weights, tiered.Weight{Name: t.Name, DType: t.DType, Shape: t.Shape, Host: f.data[t.Name]})
	}
	return weights
}

// serving returns the rig with another model, which should have f's bytes.
func (r *rig) serving(f *fixture, m *tiered.Model, err error) *rig {
	r.t.Helper()
	noError(r.t, err)
	other := *r
	other.fixture, other.model = f, m
	return &other
}

func (r *rig) publish(key string, f *fixture) *rig {
	r.t.Helper()
	m, err := r.consumer.Publish(r.t.Context(), key, f.weights()...)
	return r.serving(f, m, err)
}

func (r *rig) find(key string, f *fixture) *rig {
	r.t.Helper()
	m, err := r.store.Find(r.t.Context(), key, tiered.LoadOptions{})
	return r.serving(f, m, err)
}

func (r *rig) wantAbsent(key string, words ...string) {
	r.t.Helper()
	_, err := r.store.Find(r.t.Context(), key, tiered.LoadOptions{})
	wantError(r.t, err, tiered.ErrNotFound, words...)
}

// publisher has a small model, and a cache folder of its own.
func publisher(t *testing.T, cacheSize int64) *rig {
	t.Helper()
	return newRig(t, evenLayers(t, 1, 100), tiered.Options{Device: "none", CacheDir: t.TempDir(), CacheSize: cacheSize})
}

func TestPublishedWeightsStreamInALaterStore(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		granule := dev.Info().Granule
		f := transformer(t, granule, 4, 3)
		opts := tiered.Options{Backend: dev, VRAM: 4 * granule, RAM: 4 * granule, CacheDir: filepath.Join(t.TempDir(), "cache")}
		first := newRig(t, f, opts)
		first.wantAbsent("merged", "merged", "publish them again")
		if _, err := os.Stat(opts.CacheDir); err == nil {
			t.Error("the folder was made before it was needed")
		}
		published := first.publish("merged", f)
		published.pass()

		found := newRig(t, f, opts).find("merged", f)
		found.pass()
		got, want := found.model.Info(), first.model.Info()
		if got.Name != "merged" || got.Version != published.model.Info().Version || !reflect.DeepEqual(got.Groups, want.Groups) {
			t.Errorf("found %+v\nfor %+v", got, want)
		}
	}, "none")
}

func TestPublishReadsDeviceMemoryAfterTheStream(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		const size = 3<<20 + 77
		f := evenLayers(t, 1, size)
		r := newRig(t, f, tiered.Options{Backend: dev, VRAM: 16 << 20, RAM: 8 << 20, CacheDir: t.TempDir()})
		name, made := f.tensors[0].Name, newBuffer(t, dev, size)
		input, err := r.hold(layer(0)).Tensor(name)
		noError(t, err)
		noError(t, dev.Compute(r.stream, 50*time.Millisecond, made.ptr, input.Ptr, size))
		m, err := r.consumer.Publish(t.Context(), "k", tiered.Weight{Name: name, DType: "U8", Shape: []int64{size}, Device: made.ptr})
		r.serving(f, m, err).pass()
	}, "none")
}

func TestDraftAppearsWholeOrNotAtAll(t *testing.T) {
	ctx, r := t.Context(), publisher(t, 3<<19)
	f := writeFixture(t, 5, u8("a", 1<<20), u8("b", 10))
	infos := []tiered.TensorInfo{{Name: "a", DType: "U8", Shape: []int64{1 << 20}}, {Name: "b", DType: "U8", Shape: []int64{10}, Bytes: 10}}
	discarded, err := r.consumer.Begin(ctx, "k", infos)
	noError(t, errors.Join(err, discarded.Close()))
	wantError(t, discarded.Write(ctx, "b", 0, f.data["b"]), tiered.ErrClosed)

	d, err := r.consumer.Begin(ctx, "k", infos)
	noError(t, err)
	noError(t, errors.Join(d.Write(ctx, "b", 0, f.data["b"]), d.Write(ctx, "a", 8, f.data["a"][8:]), d.Write(ctx, "a", 0, f.data["a"][:7])))
	wantError(t, d.Write(ctx, "c", 0, nil), tiered.ErrNotFound, `"c"`)
	wantError(t, d.Write(ctx, "b", 1, f.data["b"]), tiered.ErrArgument, "outside")
	wantError(t, d.WriteDevice(ctx, "b", 0, 0, 10), tiered.ErrArgument, "null")
	wantError(t, d.Commit(ctx), tiered.ErrArgument, `byte 7 of "a"`)
	r.wantAbsent("k")

	noError(t, errors.Join(d.Write(ctx, "a", 7, f.data["a"][7:8]), d.Commit(ctx)))
	wantError(t, d.Commit(ctx), tiered.ErrClosed, "committed")
	_, err = r.consumer.Publish(ctx, "rival", f.weights()...)
	wantError(t, err, tiered.ErrCacheFull, "in use")
	found := r.find("k", f)
	noError(t, d.Close())
	_, err = r.consumer.Publish(ctx, "rival", f.weights()...)
	wantError(t, err, tiered.ErrCacheFull, "unload")
	found.pass()

	noError(t, found.model.Unload(ctx))
	r.publish("rival", f)
	r.wantAbsent("k")
}

func TestClosingTheStoreDiscardsItsDrafts(t *testing.T) {
	dir := t.TempDir()
	r := newRig(t, evenLayers(t, 1, 100), tiered.Options{Device: "none", CacheDir: dir})
	d, err := r.consumer.Begin(t.Context(), "k", r.model.Info().Tensors)
	noError(t, errors.Join(err, r.store.Close()))
	wantError(t, d.Commit(t.Context()), tiered.ErrClosed)
	if left, err := filepath.Glob(filepath.Join(dir, "*", "*")); err != nil || len(left) > 0 {
		t.Errorf("left %v: %v", left, err)
	}
}

func TestPublishingAgainSparesLoadedModels(t *testing.T) {
	r, before, after := publisher(t, 0), evenLayers(t, 2, 1000), evenLayers(t, 3, 1000)
	old := r.publish("k", before)
	r.publish("k", after)

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := r.consumer.Publish(cancelled, "k", before.weights()...)
	wantError(t, err, context.Canceled)

	old.pass()
	found := r.find("k", after)
	if found.pass(); found.model.Info().Version == old.model.Info().Version {
		t.Error("the version stayed the same")
	}
}

func TestPublishedTensorsJoinACheckpoint(t *testing.T) {
	r, extra := publisher(t, 0), writeFixture(t, 9, u8("layers.0.cast", 300, 7))
	r.publish("extra", extra)
	load := func(keys ...string) (*tiered.Model, error) {
		return r.store.LoadWith(t.Context(), r.path, tiered.LoadOptions{With: keys})
	}
	r.data["layers.0.cast"] = extra.data["layers.0.cast"]
	m, err := load("extra")
	if r.serving(r.fixture, m, err).pass(); m.Info().Groups[0].Tensors != 2 {
		t.Errorf("the groups are %+v", m.Info().Groups)
	}
	_, err = load("extra", "extra")
	wantError(t, err, tiered.ErrArgument, "layers.0.cast")
	_, err = load("extra", "absent")
	wantError(t, err, tiered.ErrNotFound, "absent")
}

func TestDamagedWeightsAreNeverLent(t *testing.T) {
	r, f := publisher(t, 0), evenLayers(t, 1, 1<<20)
	harm := func(p *rig) {
		file, err := os.OpenFile(p.model.Info().Files[0], os.O_WRONLY, 0)
		noError(t, err)
		_, err = file.WriteAt([]byte("not weights"), 1<<19)
		noError(t, errors.Join(err, file.Close()))
	}
	loaded := r.publish("k", f)
	harm(loaded)
	wantError(t, loaded.try(t.Context(), layer(0)), tiered.ErrDamaged, "removed")
	r.wantAbsent("k")

	harm(r.publish("k", f))
	r.wantAbsent("k", "checksum")
	r.publish("k", f).pass()
}

func TestPublishKeepsTypesAndNames(t *testing.T) {
	m, err := publisher(t, 0).consumer.Publish(t.Context(), "k",
		tiered.Weight{Name: "q<\"é\n", DType: "Q4_K", Shape: []int64{2, 256}, Host: make([]byte, 288)},
		tiered.Weight{Name: "scalar", DType: "BF16", Host: make([]byte, 2)})
	noError(t, err)
	if got, want := fmt.Sprint(m.Info().Tensors), "[{q<\"é\n Q4_K [2 256] 288} {scalar BF16 [] 2}]"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestPublishRefusals(t *testing.T) {
	r, one := publisher(t, 0), []byte{1}
	good := tiered.Weight{Name: "w", DType: "U8", Host: one}
	for words, weights := range map[string][]tiered.Weight{
		"no tensors":    nil,
		"two tensors":   {good, good},
		"unknown dtype": {{Name: "w", DType: "float", Host: one}},
		"takes 4 bytes": {{Name: "w", DType: "F32", Host: one}},
		"both":          {{Name: "w", DType: "U8", Host: one, Device: 256}},
		"negative":      {{Name: "w", DType: "U8", Shape: []int64{-1}}},
		"overflows":     {{Name: "w", DType: "U8", Shape: []int64{1 << 40, 1 << 40}}},
		"__metadata__":  {{Name: "__metadata__", DType: "U8", Host: one}},
		"UTF-8":         {{Name: "\xff", DType: "U8", Host: one}},
	} {
		_, err := r.consumer.Publish(t.Context(), "k", weights...)
		wantError(t, err, tiered.ErrArgument, words)
	}
	r.wantAbsent("k")
	_, err := r.consumer.Publish(t.Context(), "", good)
	wantError(t, err, tiered.ErrArgument, "key")
	_, err = tiered.Open(tiered.Options{Device: "none", CacheSize: -1})
	wantError(t, err, tiered.ErrArgument, "cache size")
	_, err = newRig(t, r.fixture, tiered.Options{Device: "none", CacheDir: r.path}).consumer.Publish(t.Context(), "k", good)
	wantError(t, err, tiered.ErrCacheUnwritable, "TIERSTORE_CACHE_DIR")
}

func TestVersionFollowsTheFiles(t *testing.T) {
	r := publisher(t, 0)
	version := func() string {
		info, err := tiered.Inspect(t.Context(), r.path)
		noError(t, err)
		return info.Version
	}
	before := version()
	noError(t, os.Chtimes(r.path, time.Time{}, time.Unix(1, 0)))
	if loaded, after := r.model.Info().Version, version(); before != loaded || before == after {
		t.Errorf("inspected %s, loaded %s, and after a change %s", before, loaded, after)
	}
}
