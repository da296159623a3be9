package vram_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// unit is the simulator's granule.
const unit = 64 << 10

// pool is a pool on a simulator that has exactly its budget, so that the driver refuses any excess.
type pool struct {
	*vram.Pool
	t        *testing.T
	dev      vram.Device
	counters *stats.Counters
}

func newPool(t *testing.T, budget int64) *pool {
	t.Helper()
	dev, err := vram.NewSim(vram.SimOptions{Memory: budget})
	check(t, err)
	c := stats.New(nil)
	c.VRAM.SetBudget(budget)
	p := &pool{vram.NewPool(dev, &c.VRAM, c), t, dev, c}
	t.Cleanup(func() {
		p.Shed(0)
		check(t, errors.Join(p.Reap(context.WithoutCancel(t.Context())), dev.Close()))
		if s := c.Snapshot(); s.VRAMUsed != 0 || s.VRAMReserved != 0 {
			t.Errorf("the ledger is left at %v", s)
		}
	})
	return p
}

func (p *pool) fixed(size int64) *vram.Block {
	home, err := p.dev.Reserve(size)
	check(p.t, err)
	b := vram.Fixed(home, size)
	p.t.Cleanup(func() { check(p.t, errors.Join(p.Retire(context.Background(), b), p.dev.Unreserve(home, size))) })
	return b
}

func (p *pool) stream() (*vram.Stream, vram.StreamID) {
	id := newStream(p.t, p.dev)
	s := vram.Attach(p.dev, id, p.counters)
	p.t.Cleanup(func() { check(p.t, s.Close()) })
	return s, id
}

func (p *pool) place(b *vram.Block) (vram.Ptr, vram.Fences) {
	p.t.Helper()
	if !p.Take(b, nil) {
		p.t.Fatal("no room")
	}
	at, after, err := p.Bind(p.t.Context(), b)
	check(p.t, err)
	return at, after
}

// freeUnderKernel frees a block that a kernel of a second has yet to read.
func (p *pool) freeUnderKernel(b *vram.Block, at vram.Ptr) *vram.Fence {
	s, id := p.stream()
	check(p.t, p.dev.Compute(id, time.Second, at+1, at, 1))
	end, err := s.Fence()
	check(p.t, err)
	p.Used(end, b)
	p.Free(b)
	return end
}

func TestFootprint(t *testing.T) {
	quarters := func(n int) []*vram.Block { return slices.Repeat([]*vram.Block{vram.Floating(unit/4-255, unit)}, n) }
	for name, c := range map[string]struct {
		blocks []*vram.Block
		units  int64
	}{
		"nothing":                  {nil, 0},
		"a full slab":              {quarters(4), 1},
		"one more":                 {quarters(5), 2},
		"sizes share no slab":      {append(quarters(1), vram.Floating(unit/2, unit)), 2},
		"a slab grows to fit well": {[]*vram.Block{vram.Floating(unit*3/4, unit)}, 3},
		"fixed blocks":             {[]*vram.Block{vram.Fixed(0, unit), vram.Fixed(unit, 2*unit)}, 3},
	} {
		if got := vram.Footprint(c.blocks); got != c.units*unit {
			t.Errorf("%s: %d bytes, want %d", name, got, c.units*unit)
		}
	}
}

func TestFloatingBlocksWasteLittle(t *testing.T) {
	for _, granule := range []int64{unit, 2 << 20} {
		for size := int64(1); size < 1<<36; size += size/7 + 1 {
			aligned := (size + vram.Alignment - 1) / vram.Alignment * vram.Alignment
			if cost := vram.Floating(size, granule).Cost(); cost < aligned || cost > aligned+aligned/31 {
				t.Errorf("%d bytes cost %d with a granule of %d", size, cost, granule)
			}
		}
	}
}

// Blocks of several kinds come and go. Each keeps its bytes, and the driver is never asked for too much.
func TestPoolChurn(t *testing.T) {
	p, random := newPool(t, 6*unit), rand.New(rand.NewPCG(1, 2))
	var blocks []*vram.Block
	var sizes []int64
	for range 6 {
		for _, size := range []int64{unit, 2 * unit} {
			blocks, sizes = append(blocks, p.fixed(size)), append(sizes, size)
		}
		for _, size := range []int64{1000, unit / 4, unit * 3 / 4} {
			blocks, sizes = append(blocks, vram.Floating(size, unit)), append(sizes, size)
		}
	}
	placed := map[int][]byte{}
	free := func(i int) {
		if mem := placed[i]; !slices.Equal(mem, slices.Repeat([]byte{byte(i)}, len(mem))) {
			t.Fatalf("block %d was overwritten", i)
		}
		p.Free(blocks[i])
		delete(placed, i)
	}
	for range 1000 {
		if i := random.IntN(len(blocks)); placed[i] != nil {
			free(i)
		} else if p.Take(blocks[i], nil) {
			at, _, err := p.Bind(t.Context(), blocks[i])
			check(t, err)
			if at%vram.Alignment != 0 {
				t.Fatalf("block %d lies at %#x", i, at)
			}
			placed[i] = at.Host(sizes[i])
			copy(placed[i], slices.Repeat([]byte{byte(i)}, int(sizes[i])))
		}
	}
	for i := range placed {
		free(i)
	}
	if s := p.counters.Snapshot(); s.VRAMPeak != 6*unit || s.PoolHits == 0 {
		t.Errorf("the pool was not put to work: %v", s)
	}
}

func TestTheNextTenantIsOrderedAfterTheLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(t, unit)
		a, b := p.fixed(unit), p.fixed(unit)
		at, _ := p.place(a)
		if p.Take(b, nil) {
			t.Fatal("two blocks fit the room of one")
		}
		end := p.freeUnderKernel(a, at)
		_, after := p.place(b)
		if !slices.Contains(after, end) || end.Passed() {
			t.Error("Bind should hand on the running kernel's fence, and not wait for it")
		}
		p.Free(b)
	})
}

func TestTakePrefersNewMemoryToAnothersWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(t, 2*unit)
		a, b := p.fixed(unit), p.fixed(unit)
		at, _ := p.place(a)
		p.freeUnderKernel(a, at)
		if _, after := p.place(b); len(after) > 0 {
			t.Error("the block must wait for a kernel, though there was other room")
		}
		p.Free(b)
	})
}

func TestASlabIsDestroyedOnlyAfterItsWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPool(t, 2*unit)
		small, large := p.fixed(unit), p.fixed(2*unit)
		at, _ := p.place(small)
		end := p.freeUnderKernel(small, at)

		impatient, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		p.Shed(0)
		if err := p.Reap(impatient); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Reap under a running kernel: %v", err)
		}
		p.place(large)
		if !end.Passed() {
			t.Error("the slab was replaced under a running kernel")
		}
		p.Free(large)
	})
}
