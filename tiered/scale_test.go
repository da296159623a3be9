package tiered_test

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

const tinyTensor = 256

// manyExperts has n tiny tensors, six to an expert and 256 experts to a layer.
func manyExperts(t testing.TB, n int) *fixture {
	tensors := make([]synth.Tensor, n)
	for i := range tensors {
		tensors[i] = u8(fmt.Sprintf("model.layers.%d.mlp.experts.%d.proj%d.weight", i/1536, i/6%256, i%6), tinyTensor)
	}
	return writeFixture(t, 1, tensors...)
}

// wholeLife does to a model, of which VRAM holds half, all that visits each of its tensors.
func wholeLife(t testing.TB, f *fixture, step func(name string, do func())) {
	ctx := t.Context()
	store, err := tiered.Open(tiered.Options{Device: "sim", VRAM: f.bytes/2/unit*unit + 2*unit, RAM: 4*f.bytes + ampleRAM})
	noError(t, err)
	c := store.Consumer(0)
	var m *tiered.Model
	step("load", func() { m, err = store.Load(ctx, f.path) })
	noError(t, err)
	step("passes", func() {
		groups := m.Info().Groups
		for i := range 2 * len(groups) {
			l, err := c.Acquire(ctx, m, groups[i%len(groups)].Name)
			noError(t, err)
			noError(t, l.Release())
		}
	})
	step("status", func() { store.Status() })
	step("sleep", func() { noError(t, m.Sleep(ctx, stats.RAM)) })
	step("wake", func() { noError(t, m.Wake(ctx)) })
	targets := make([]tiered.Target, len(f.tensors))
	for i, tensor := range f.tensors {
		targets[i] = tiered.Target{Part: tiered.Part{Tensor: tensor.Name}, Host: make([]byte, tinyTensor)}
	}
	step("copy", func() { noError(t, c.Copy(ctx, m, targets...)) })
	step("close", func() { noError(t, store.Close()) })
}

func TestMemoryGrowsNoFasterThanTheTensors(t *testing.T) {
	allocated := func(n int) uint64 {
		var before, after runtime.MemStats
		f := manyExperts(t, n)
		runtime.ReadMemStats(&before)
		wholeLife(t, f, func(_ string, do func()) { do() })
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocated(600), allocated(6000); many > 15*few {
		t.Errorf("ten times the tensors took %d bytes, against %d", many, few)
	}
}

// BenchmarkManyTensors times each step. Its time for one tensor should not grow with their number.
func BenchmarkManyTensors(b *testing.B) {
	for _, n := range []int{25_000, 250_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			f := manyExperts(b, n)
			for b.Loop() {
				wholeLife(b, f, func(name string, do func()) {
					began := b.Elapsed()
					do()
					b.ReportMetric(float64(b.Elapsed()-began)/float64(n), name+"-ns/tensor")
				})
			}
		})
	}
}

// distantFile holds every read until its server answers.
type distantFile struct {
	size         int64
	reads, bytes atomic.Int64
	answer       chan struct{}
}

func (f *distantFile) Len() int64 { return f.size }

func (f *distantFile) Read(dst []byte, _ int64) error {
	f.reads.Add(1)
	f.bytes.Add(int64(len(dst)))
	<-f.answer
	return nil
}

func TestASlowFileIsReadInLargePartsAtOnce(t *testing.T) {
	const size, readSize = 32 << 20, 4 << 20
	synctest.Test(t, func(t *testing.T) {
		dev, counters := newSim(t, vram.SimOptions{}), stats.New(nil)
		ram, err := ramcache.New(1<<30, dev, counters)
		noError(t, err)
		p, dst := pipeline.New(dev, ram, counters), newBuffer(t, dev, size)
		file, done := &distantFile{size: size, answer: make(chan struct{})}, make(chan error)
		go func() {
			_, err := p.Move(t.Context(), p.NewTurn(true), file, pipeline.Target{Len: size, Device: dst.ptr})
			done <- err
		}()
		synctest.Wait()
		if reads, bytes := file.reads.Load(), file.bytes.Load(); reads != size/readSize || bytes != size {
			t.Errorf("%d reads of %d bytes in all are under way", reads, bytes)
		}
		close(file.answer)
		noError(t, <-done)
		noError(t, p.Close())
		noError(t, ram.Close())
	})
}

func TestSmallTensorsShareARead(t *testing.T) {
	tensors := make([]synth.Tensor, 1000)
	for i := range tensors {
		tensors[i] = u8(fmt.Sprintf("layers.0.part%04d", i), 1024)
	}
	r := newRig(t, writeFixture(t, 1, tensors...), tiered.Options{Device: "sim", VRAM: 64 * unit, RAM: 1 << 30})
	noError(t, r.acquire(layer(0)).Release())
	if s := r.store.Stats(); s.NVMeBytes != uint64(r.bytes) || s.NVMeBytes/s.NVMeLoads < unit/2 {
		t.Errorf("%d bytes took %d reads", s.NVMeBytes, s.NVMeLoads)
	}
}
