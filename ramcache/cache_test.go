package ramcache

import (
	"errors"
	"math"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/stats"
)

func TestCost(t *testing.T) {
	for size, want := range map[int64]int64{
		0: pages(1), 1: pages(1), pages(1): pages(1), pages(1) + 1: pages(2), math.MaxInt64: math.MaxInt64,
	} {
		if got := Cost(size); got != want {
			t.Errorf("Cost(%d) = %d, want %d", size, got, want)
		}
	}
}

func TestImpossibleSizesAreRefused(t *testing.T) {
	if _, err := New(-1, nil, stats.New(nil)); err == nil {
		t.Error("took a negative budget")
	}
	for _, budget := range []int64{0, pages(2)} {
		f := newFixture(t, budget)
		for _, size := range []int64{-1, budget + 1, math.MaxInt64} {
			if _, err := f.Scratch(t.Context(), size); err == nil || f.Take(1, size) != nil || f.Offer(1, size) != nil {
				t.Errorf("gave %d bytes from a budget of %d", size, budget)
			}
		}
	}
}

func TestEntryIsVisibleOnlyOncePublished(t *testing.T) {
	f := newFixture(t, pages(4))
	e := f.Offer(1, 100)
	if n := len(f.bytes(e)); n != 100 || !e.Pinned() {
		t.Errorf("%d bytes, pinned %v", n, e.Pinned())
	}
	if f.Get(1) != nil || f.Has(1) || f.Offer(1, 100) != nil {
		t.Error("an entry being filled was found, or offered twice")
	}
	e.Release()
	f.wantHas(false, 1)
	f.wantLedger(pages(1), pages(1))

	f.access(1, 100)
	f.wantHas(true, 1)
	f.wantLedger(pages(1), 0)
}

func TestTakenEntryLivesByReferencesUnlessKept(t *testing.T) {
	f := newFixture(t, pages(4))
	e := f.hold(1, 100)
	e.Retain()
	if f.Get(1) != e {
		t.Fatal("Get missed a referenced entry")
	}
	for range 3 {
		f.wantHas(true, 1)
		e.Release()
	}
	f.wantHas(false, 1)

	f.keep(2, 100)
	e.Retain()
	e.Keep()
	e.Release()
	if _, err := e.Bytes(); !errors.Is(err, errReleased) || e.Pinned() {
		t.Errorf("Bytes after the last Release: %v", err)
	}
	f.wantHas(true, 2)
}

func TestTakeEvictsTheStalestOrNothing(t *testing.T) {
	f := newFixture(t, pages(4))
	defer f.hold(0, pages(1)).Release()
	for key := range Key(3) {
		f.keep(key+1, pages(1))
	}
	f.Get(1).Release()
	if f.Take(1, pages(4)) != nil {
		t.Fatal("took room that a reference holds")
	}
	f.wantHas(true, 0, 1, 2, 3)

	defer f.hold(4, pages(2)).Release()
	f.wantHas(false, 2, 3)
	f.wantHas(true, 0, 1, 4)
	if n, bytes := f.ram.Evictions.Load(), f.ram.BytesEvicted.Load(); n != 2 || int64(bytes) != pages(2) {
		t.Errorf("counted %d evictions of %d bytes", n, bytes)
	}
}

func TestDroppedOrReplacedEntryKeepsItsBytes(t *testing.T) {
	f := newFixture(t, pages(2))
	old := f.hold(7, 1)
	old.Keep()
	next := f.Take(7, 1)
	f.bytes(next)[0] = 0
	next.Publish()
	if f.bytes(old)[0] != 7 {
		t.Error("a referenced buffer was reused")
	}
	old.Release()
	f.wantHas(true, 7)

	f.Drop(7)
	next.Publish()
	next.Keep()
	f.wantHas(false, 7)
	f.wantLedger(pages(2), pages(1))
	next.Release()
	f.Trim()
	f.wantLedger(0, 0)
	if f.pin.bytes != 0 || f.ram.Evictions.Load() != 0 {
		t.Errorf("%d bytes pinned after Trim, %d evictions", f.pin.bytes, f.ram.Evictions.Load())
	}
}

func TestSetBudgetDrains(t *testing.T) {
	f := newFixture(t, pages(8))
	a, b := f.hold(1, pages(2)), f.hold(2, pages(2))
	f.keep(3, pages(2))
	f.stage(pages(2)).Release()
	if over := f.SetBudget(pages(3)); over != pages(1) || f.pin.bytes != pages(4) {
		t.Errorf("%d bytes over, %d pinned", over, f.pin.bytes)
	}
	if f.Take(4, 1) != nil {
		t.Error("took room over the budget")
	}
	a.Release()
	f.wantLedger(pages(2), 0)
	b.Release()
}

func TestSetShareLimitsRistrettoAlone(t *testing.T) {
	f := newFixture(t, pages(4))
	for key := range Key(3) {
		f.keep(key, 1)
	}
	f.SetShare(pages(1))
	f.wantHas(false, 0, 1)
	f.wantHas(true, 2)
	f.SetShare(0)
	f.keep(3, 1)
	f.access(4, 1)
	f.wantHas(false, 2, 3, 4)
	f.hold(5, pages(4)).Release()
}

func TestCloseLeavesReferencedEntriesValid(t *testing.T) {
	f := newFixture(t, pages(4))
	f.keep(1, 1)
	e := f.hold(42, 1)
	e.Keep()
	if err := f.Close(); err == nil || !strings.Contains(err.Error(), "[42]") {
		t.Errorf("Close: %v", err)
	}
	f.wantLedger(pages(1), 0)
	if _, err := f.Scratch(t.Context(), 1); !errors.Is(err, errClosed) || f.Get(42) != nil || f.Take(2, 1) != nil {
		t.Errorf("a closed cache still serves: %v", err)
	}
	if f.bytes(e)[0] != 42 {
		t.Error("Close changed a referenced entry")
	}
	e.Release()
}

func TestFailedPinIsCountedAndSurvived(t *testing.T) {
	f := newFixture(t, pages(1))
	f.pin.pinErr = errors.New("no more locked memory")
	e := f.hold(1, 1)
	defer e.Release()
	if n := f.backing.counters.PinFailures.Load(); n != 1 || e.Pinned() || f.bytes(e)[0] != 1 {
		t.Errorf("%d failures, pinned %v", n, e.Pinned())
	}
}

func TestFailedUnpinKeepsTheAddressFromReuse(t *testing.T) {
	f := newFixture(t, pages(1))
	f.pin.unpinErr = errors.New("device lost")
	e := f.hold(1, pages(1))
	mem := f.bytes(e)
	e.Release()
	f.Trim()
	if err := unix.Madvise(mem, unix.MADV_NORMAL); err != nil || mem[0] != 0 {
		t.Errorf("want the addresses kept and the page gone: %v", err)
	}
}

func TestFailedMappingLeaksNothing(t *testing.T) {
	f := newFixture(t, math.MaxInt64)
	e := f.Take(1, 1<<62)
	if _, err := e.Bytes(); !errors.Is(err, unix.ENOMEM) {
		t.Errorf("got %v", err)
	}
	e.Release()
	f.wantLedger(0, 0)
}

func TestLargeBufferIsAlignedForHugePages(t *testing.T) {
	const size = 2*touchThreads*hugePage + 1
	c, err := New(Cost(size), nil, stats.New(nil))
	must(t, err)
	e := c.Take(1, size)
	mem, err := e.Bytes()
	must(t, err)
	if p := uintptr(unsafe.Pointer(&mem[0])); p%hugePage != 0 || cap(mem) != size || mem[size-1] != 0 || e.Pinned() {
		t.Errorf("%d bytes at %#x, pinned %v", cap(mem), p, e.Pinned())
	}
	e.Release()
	must(t, c.Close())
}

func BenchmarkNew(b *testing.B) {
	b.ReportAllocs()
	counters := stats.New(nil)
	for b.Loop() {
		c, err := New(64<<30, nil, counters)
		must(b, err)
		must(b, c.Close())
	}
}

// BenchmarkAccess uses as many entries as a large mixture has experts.
func BenchmarkAccess(b *testing.B) {
	const experts = 30_000
	for name, keys := range map[string]Key{"all fit": experts, "half fit": 2 * experts} {
		b.Run(name, func(b *testing.B) {
			f := newFixture(b, pages(experts))
			for key := Key(0); b.Loop(); key++ {
				f.access(key%keys, 1)
			}
		})
	}
}
