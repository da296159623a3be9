package tiered_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// onOtherDTypes runs a test for each dtype that packs, but BF16, which the other tests have.
func onOtherDTypes(t *testing.T, test func(*testing.T, vram.Device, codec.DType)) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		for _, d := range []codec.DType{codec.F8E4M3, codec.F16, codec.F32} {
			t.Run(d.String(), func(t *testing.T) { test(t, dev, d) })
		}
	})
}

// packedRig has the model packed beforehand.
func packedRig(t *testing.T, f *fixture, dev vram.Device, budget int64) *rig {
	r := newRig(t, f, tiered.Options{Backend: dev, VRAM: budget, RAM: 3 * f.bytes, Pack: true, CacheDir: t.TempDir()})
	noError(t, r.model.Pack(t.Context(), nil))
	return r
}

func TestBlocksOfOtherDTypesArriveExactAndSmaller(t *testing.T) {
	t.Parallel()
	onOtherDTypes(t, func(t *testing.T, dev vram.Device, d codec.DType) {
		f := gaussianOf(t, d, 4, layerFor(dev))
		r := packedRig(t, f, dev, 2*f.bytes)
		r.checkAll()
		if s := r.store.Stats(); int64(s.BytesUploaded) > f.bytes*9/10 || s.FallbackDispatches > 0 {
			t.Errorf("of %d bytes: %v", f.bytes, s)
		}
	})
}

func TestAScheduleKeepsOtherDTypesPacked(t *testing.T) {
	onOtherDTypes(t, func(t *testing.T, dev vram.Device, d codec.DType) {
		if strings.Contains(t.Name(), connected) {
			t.Skip("a connected store has no schedules")
		}
		f := gaussianOf(t, d, 16, 2<<20) // smaller steps would not gain the time of a launch
		p := packedRig(t, f, dev, f.bytes*8/10).schedule(tiered.ScheduleOptions{})
		p.pass()
		if held := p.Status(); held.PackedBytes == 0 || held.LinkBytes > held.StreamedBytes*9/10 {
			t.Errorf("%+v", held)
		}
	})
}

func TestATableKeepsOtherDTypesPacked(t *testing.T) {
	onOtherDTypes(t, func(t *testing.T, dev vram.Device, d codec.DType) {
		if strings.Contains(t.Name(), connected) {
			t.Skip("a connected store has no expert tables")
		}
		size := dev.Info().Granule/2 + 32<<10
		f := mixtureOf(t, d, tableLayers, tableExperts, size)
		r := packedRig(t, f, dev, 4*f.bytes).table(tiered.TableOptions{VRAM: 48*size + dev.Info().Granule})
		random := rand.New(rand.NewPCG(1, 1))
		for call := range 8 * tableLayers {
			r.route(call%tableLayers, sticky(random, tableExperts)...)
		}
		noError(t, errors.Join(r.Join(), r.dev.Graphs().Drain()))
		if held := r.Status(); held.PackedBytes == 0 || held.RAMBytes > f.bytes*95/100 {
			t.Errorf("of %d bytes: %+v", f.bytes, held)
		}
	})
}

func TestBlocksPackedInPartShrinkWhenTheRestIsPacked(t *testing.T) {
	t.Parallel()
	const each, pairs = 32 << 10, 16 // so that every block has both dtypes
	f := &fixture{path: filepath.Join(t.TempDir(), "m.safetensors"), data: map[string][]byte{}}
	for i := range 8 * pairs {
		for _, d := range []codec.DType{codec.BF16, codec.F32} {
			name, n := fmt.Sprintf("%s.w%03d_%s", layer(i/pairs), i, d), each/d.Width()
			f.tensors = append(f.tensors, synth.Tensor{Name: name, DType: d.String(), Shape: []int64{int64(n)}})
			f.data[name], f.bytes = codectest.Weights(d, uint64(i), n), f.bytes+each
		}
	}
	noError(t, synth.Write(f.path, f.tensors, func(i int, off int64, dst []byte) { copy(dst, f.data[f.tensors[i].Name][off:]) }))
	opts := tiered.Options{Device: "sim", VRAM: 2 * f.bytes, RAM: 8 * f.bytes, Pack: true, CacheDir: t.TempDir()}
	earlier, err := tiered.Open(opts)
	noError(t, err)
	model, err := earlier.Load(t.Context(), f.path)
	noError(t, err)
	noError(t, errors.Join(model.Pack(t.Context(), nil), earlier.Close()))

	// The folder becomes one of format version 1. It is too full for the background, which evicts nothing.
	cache := nvme.NewCache(nvme.CacheOptions{Dir: opts.CacheDir}, stats.New(nil))
	folder, err := cache.List(t.Context())
	noError(t, err)
	for _, entry := range folder.Entries {
		if !strings.HasPrefix(entry.Key, "v1/") {
			noError(t, os.Remove(entry.Path))
		}
	}
	draft, err := cache.Create(t.Context(), "filler", "filler", f.bytes/2)
	noError(t, err)
	_, err = draft.WriteAt(make([]byte, f.bytes/2), 0)
	noError(t, err)
	filler, err := draft.Commit(t.Context(), f.bytes/2)
	noError(t, err)
	noError(t, filler.Close())

	opts.CacheSize, opts.VRAM = f.bytes, f.bytes/4
	r := newRig(t, f, opts)
	r.untilPacked(f.bytes * 88 / 100)
	share := func() (most float64) { // which is that of a group with no block left in VRAM
		r.checkAll()
		for _, g := range r.model.Info().Groups {
			l := r.acquire(g.Name)
			uploaded, _ := l.Moved()
			noError(t, l.Release())
			most = max(most, float64(uploaded)/float64(g.Bytes))
		}
		return most
	}
	before := share()
	noError(t, r.model.Pack(t.Context(), nil))
	r.checkAll()
	if after := share(); before < 0.8 || before > 0.86 || after < 0.7 || after > 0.78 {
		t.Errorf("a block crossed the link at %.3f of its size, and then at %.3f", before, after)
	}
}
