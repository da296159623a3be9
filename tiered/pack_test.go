package tiered_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// gaussian has BF16 layers of about the given size, with fused experts and some tensors that do not pack.
func gaussian(t *testing.T, layers int, size int64) *fixture {
	t.Helper()
	return gaussianOf(t, codec.BF16, layers, size)
}

func gaussianOf(t *testing.T, d codec.DType, layers int, size int64) *fixture {
	t.Helper()
	size = size * 2 / int64(d.Width())
	weight := func(name string, shape ...int64) synth.Tensor {
		return synth.Tensor{Name: name, DType: d.String(), Shape: shape}
	}
	f := &fixture{path: filepath.Join(t.TempDir(), "m.safetensors"), data: map[string][]byte{}}
	for i := range layers {
		f.tensors = append(f.tensors, weight(layer(i)+".attn.weight", size/4+13), u8(layer(i)+".mask", 1001),
			weight(layer(i)+".norm.weight", 100), weight(layer(i)+".mlp.weight", size/4/250, 250))
	}
	f.tensors = append(f.tensors, weight(layer(0)+".mlp.experts.up_proj", 4, size/8/101, 101))
	for i, tensor := range f.tensors {
		n := int64(1)
		for _, dim := range tensor.Shape {
			n *= dim
		}
		data := make([]byte, n)
		if tensor.DType == d.String() {
			data = codectest.Weights(d, uint64(i), int(n))
		}
		f.data[tensor.Name], f.bytes = data, f.bytes+int64(len(data))
	}
	noError(t, synth.Write(f.path, f.tensors, func(i int, off int64, dst []byte) { copy(dst, f.data[f.tensors[i].Name][off:]) }))
	return f
}

// checkAll is pass for a model with fused experts.
func (r *rig) checkAll() {
	r.t.Helper()
	seen := map[string]int64{}
	for _, g := range r.model.Info().Groups {
		l := r.acquire(g.Name)
		for tensor := range l.Tensors() {
			noError(r.t, verifyTensor(r.t.Context(), l, tensor, r.data[tensor.Name][seen[tensor.Name]:][:tensor.Bytes]))
			seen[tensor.Name] += tensor.Bytes
		}
		noError(r.t, l.Release())
	}
}

func layerFor(dev vram.Device) int64 { return max(4*dev.Info().Granule, 2<<20) }

func TestPackedBlocksArriveExactAndSmaller(t *testing.T) {
	t.Parallel()
	onDevices(t, func(t *testing.T, dev vram.Device) {
		f, cache := gaussian(t, 4, layerFor(dev)), t.TempDir()
		for name, ram := range map[string]int64{"from RAM": 2 * f.bytes, "from disk": max(f.bytes/3, 4<<20)} {
			t.Run(name, func(t *testing.T) {
				opts := tiered.Options{Backend: dev, VRAM: f.bytes / 2, RAM: ram, Pack: true, CacheDir: cache}
				if dev.Info().Host {
					opts.RAM = f.bytes / 2
				}
				r := newRig(t, f, opts)
				noError(t, r.model.Pack(t.Context(), nil))
				if uploaded, read := r.moved(); max(uploaded, read) > f.bytes*8/10 {
					t.Errorf("the first pass uploaded %d and read %d of %d bytes", uploaded, read, f.bytes)
				}
				for range 2 {
					r.checkAll()
				}
				s := r.store.Stats()
				if s.FallbackDispatches > 0 || !dev.Info().Host && (s.KernelLaunches == 0 || s.TimedDispatches == 0) {
					t.Errorf("want launches and no fallback: %v", s)
				}
			})
		}
	}, "none")
}

func TestCopyUsesPackedBytes(t *testing.T) {
	t.Parallel()
	onDevices(t, func(t *testing.T, dev vram.Device) {
		f := gaussian(t, 2, layerFor(dev))
		r := newRig(t, f, tiered.Options{Backend: dev, VRAM: 1 << 30, Pack: true, CacheDir: t.TempDir()})
		noError(t, r.model.Pack(t.Context(), nil))
		var targets []tiered.Target
		buffers := map[string]*buffer{}
		for name, data := range f.data {
			buffers[name] = newBuffer(t, dev, int64(len(data)))
			targets = append(targets, tiered.Target{Part: tiered.Part{Tensor: name}, Device: buffers[name].ptr, Size: int64(len(data))})
		}
		noError(t, r.consumer.Copy(t.Context(), r.model, targets...))
		for name, data := range f.data {
			noError(t, buffers[name].expect(r.stream, data))
		}
		if uploaded := int64(r.store.Stats().BytesUploaded); uploaded > f.bytes*8/10 {
			t.Errorf("uploaded %d of %d bytes", uploaded, f.bytes)
		}
	})
}

// untilPacked makes passes until they upload no more than most.
func (r *rig) untilPacked(most int64) {
	r.t.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(20 * time.Millisecond) {
		r.checkAll()
		if uploaded, _ := r.moved(); uploaded <= most {
			return
		} else if time.Now().After(deadline) {
			r.t.Fatalf("a pass still uploads %d bytes, want %d", uploaded, most)
		}
	}
}

func TestPackingInTheBackgroundAndAfterDamage(t *testing.T) {
	t.Parallel()
	f, cache := gaussian(t, 4, 2<<20), t.TempDir()
	r := newRig(t, f, tiered.Options{Device: "sim", VRAM: 4 << 20, RAM: 64 << 20, Pack: true, CacheDir: cache})
	r.untilPacked(f.bytes * 3 / 4)

	damage(t, cache)
	noError(t, r.model.Sleep(t.Context(), stats.NVMe))
	r.checkAll()
	if r.store.Stats().FallbackDispatches == 0 {
		t.Error("the fall back to the raw file was not counted")
	}
	r.untilPacked(f.bytes * 3 / 4)
}

func TestSleepOutlivesADamagedSegment(t *testing.T) {
	t.Parallel()
	f, cache := gaussian(t, 2, 2<<20), t.TempDir()
	r := newRig(t, f, tiered.Options{Device: "sim", Pack: true, CacheDir: cache})
	noError(t, r.model.Pack(t.Context(), nil))
	damage(t, cache)
	noError(t, r.model.Sleep(t.Context(), stats.RAM))
	r.checkAll()
}

func TestPackedEntriesThatCannotBeStagedMoveRaw(t *testing.T) {
	t.Parallel()
	dev, err := vram.NewSim(vram.SimOptions{Fault: func(call string) error {
		if call == "Pin" {
			return errors.New("refused")
		}
		return nil
	}})
	noError(t, err)
	t.Cleanup(func() { noError(t, dev.Close()) })
	r := newRig(t, gaussian(t, 24, 512<<10), tiered.Options{Backend: dev, VRAM: 8 << 20, RAM: 64 << 20, Pack: true, CacheDir: t.TempDir()})
	noError(t, r.model.Pack(t.Context(), nil))
	r.checkAll()
	noError(t, r.store.SetRAM(t.Context(), 3<<20))
	r.checkAll()
	noError(t, r.store.SetRAM(t.Context(), 64<<20))
}

func TestTheLeastBudgetCountsDecodeScratch(t *testing.T) {
	t.Parallel()
	f := evenLayers(t, 2, 9<<20+1001) // large enough that the scratch grows with the budget
	open := func(budget int64) *rig {
		return newRig(t, f, tiered.Options{Device: "sim", VRAM: budget, Pack: true, CacheDir: t.TempDir()})
	}
	least := open(1 << 20).model.LeastBudget()
	open(least).checkAll()
	tight := open(least - 64<<10)
	var err error
	for _, g := range tight.model.Info().Groups {
		l, refusal := tight.consumer.Acquire(t.Context(), tight.model, g.Name)
		if err = errors.Join(err, refusal); refusal == nil {
			noError(t, l.Release())
		}
	}
	wantError(t, err, tiered.ErrTooLarge, fmt.Sprint(least))
}

func TestADecodeWaitsForASlowKernel(t *testing.T) {
	onDevices(t, func(t *testing.T, dev vram.Device) {
		size := max(4*dev.Info().Granule, 512<<10)
		f := gaussian(t, 3, size)
		r := newRig(t, f, tiered.Options{Backend: dev, VRAM: 2 * size, RAM: 16 * size, Pack: true, CacheDir: t.TempDir()})
		noError(t, r.model.Pack(t.Context(), nil))
		r.checkAll()
		r.checkAll()
		name := layer(0) + ".mlp.weight"
		l, seen := r.acquire(layer(0)), newBuffer(t, dev, size)
		w, err := l.Tensor(name)
		noError(t, err)
		noError(t, dev.Compute(r.stream, 200*time.Millisecond, seen.ptr, w.Ptr, w.Bytes))
		decodes := r.store.Stats().KernelLaunches
		noError(t, l.Release())
		noError(t, r.acquire(layer(1)).Release())
		r.use(layer(2))
		noError(t, seen.expect(r.stream, f.data[name]))
		if r.store.Stats().KernelLaunches == decodes {
			t.Error("nothing was decoded after the release")
		}
	})
}

func damage(t *testing.T, cache string) {
	t.Helper()
	listing, err := nvme.NewCache(nvme.CacheOptions{Dir: cache}, stats.New(nil)).List(t.Context())
	noError(t, err)
	entry, err := os.OpenFile(listing.Entries[0].Path, os.O_WRONLY, 0)
	noError(t, err)
	_, err = entry.WriteAt([]byte("damage"), listing.Entries[0].Bytes/2)
	noError(t, errors.Join(err, entry.Close()))
}
