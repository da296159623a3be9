package ramcache

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
)

func TestConcurrentUseKeepsBytesAndLedger(t *testing.T) {
	const budget = 48
	f := newFixture(t, pages(budget))
	var wg sync.WaitGroup
	for seed := range uint64(16) {
		wg.Go(func() {
			rng := rand.New(rand.NewPCG(seed, 0))
			for range 1000 {
				switch key := Key(rng.IntN(1 + rng.IntN(60))); rng.IntN(40) {
				case 0:
					f.SetBudget(pages(budget/2 + rng.IntN(budget/2+1)))
				case 1:
					f.SetShare(pages(rng.IntN(2 * budget)))
				case 2:
					f.Drop(key)
				case 3:
					f.Trim()
				default:
					f.use(rng, key)
				}
			}
		})
	}
	wg.Wait()
	if used := f.ram.Used(); used != f.idleBytes+f.spares.bytes || f.keptBytes != f.idleBytes || f.ram.Free() < 0 {
		t.Errorf("at rest: %d used, %d idle, %d kept, %d spare", used, f.idleBytes, f.keptBytes, f.spares.bytes)
	}
	if peak := f.backing.counters.Snapshot().RAMPeak; peak > pages(budget) || f.ram.Evictions.Load() == 0 {
		t.Errorf("peak %d, %d evictions", peak, f.ram.Evictions.Load())
	}
}

// use gets or fills an entry for key, and checks its bytes after others have run.
func (f fixture) use(rng *rand.Rand, key Key) {
	want := bytes.Repeat([]byte{byte(key)}, int(pages(1+int(key)%5))-int(key))
	e := f.Get(key)
	fresh := e == nil
	if fresh {
		if e = f.create(rng, key, int64(len(want))); e == nil {
			return
		}
	}
	defer e.Release()
	mem, err := e.Bytes()
	if err != nil {
		f.t.Error(err)
		return
	}
	if fresh {
		if rng.IntN(10) == 0 {
			clear(mem) // a load that failed
			return
		}
		copy(mem, want)
		e.Publish()
	}
	if rng.IntN(2) == 0 {
		e.Keep()
	}
	if runtime.Gosched(); !bytes.Equal(mem, want) {
		f.t.Errorf("key %d holds wrong bytes", key)
	}
}

func (f fixture) create(rng *rand.Rand, key Key, size int64) *Entry {
	switch rng.IntN(3) {
	case 0:
		return f.Offer(key, size)
	case 1:
		return f.Take(key, size)
	}
	ctx, cancel := context.WithCancel(f.t.Context())
	defer cancel()
	if rng.IntN(3) == 0 {
		go cancel()
	}
	e, err := f.Scratch(ctx, size)
	if err != nil && !errors.Is(err, context.Canceled) {
		f.t.Error(err)
	}
	return e
}
