package ramcache

import (
	"errors"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/tierstore/tierstore/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakePinner knows what is pinned, and so what is resident.
type fakePinner struct {
	pinErr, unpinErr error
	unpinGate        chan struct{} // if set, Unpin waits for it to close

	mu          sync.Mutex
	pinned      map[*byte]int
	bytes, peak int64
	calls       int
}

func (p *fakePinner) Pin(mem []byte) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calls++
	if p.pinErr != nil {
		return p.pinErr
	}
	p.pinned[&mem[0]] = len(mem)
	p.bytes += int64(len(mem))
	p.peak = max(p.peak, p.bytes)
	return nil
}

func (p *fakePinner) Unpin(mem []byte) error {
	if p.unpinGate != nil {
		<-p.unpinGate
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.calls++
	if p.pinned[&mem[0]] != len(mem) {
		return errors.New("not what was pinned")
	}
	delete(p.pinned, &mem[0])
	p.bytes -= int64(len(mem))
	return p.unpinErr
}

func (p *fakePinner) callCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.calls
}

// fixture is a cache that must end with nothing charged or pinned.
type fixture struct {
	*Cache
	t   testing.TB
	pin *fakePinner
}

func pages(n int) int64 { return int64(n) * pageSize }

func newFixture(t testing.TB, budget int64) fixture {
	t.Helper()
	pin := &fakePinner{pinned: make(map[*byte]int)}
	c, err := New(budget, pin, stats.New(nil))
	must(t, err)
	f := fixture{c, t, pin}
	t.Cleanup(func() {
		if err := c.Close(); !errors.Is(err, pin.unpinErr) {
			t.Errorf("Close: %v, want %v", err, pin.unpinErr)
		}
		f.wantLedger(0, 0)
		if pin.bytes != 0 || pin.peak > budget {
			t.Errorf("%d bytes still pinned; at most %d were, under a budget of %d", pin.bytes, pin.peak, budget)
		}
	})
	return f
}

func (f fixture) bytes(e *Entry) []byte {
	f.t.Helper()
	if e == nil {
		f.t.Fatal("got no entry")
	}
	mem, err := e.Bytes()
	must(f.t, err)
	return mem
}

// hold returns a published entry that lives by its reference alone.
func (f fixture) hold(key Key, size int64) *Entry {
	f.t.Helper()
	e := f.Take(key, size)
	f.bytes(e)[0] = byte(key)
	e.Publish()
	return e
}

// keep leaves an idle entry.
func (f fixture) keep(key Key, size int64) {
	f.t.Helper()
	e := f.hold(key, size)
	e.Keep()
	e.Release()
}

func (f fixture) stage(size int64) *Entry {
	f.t.Helper()
	e, err := f.Scratch(f.t.Context(), size)
	must(f.t, err)
	f.bytes(e)
	return e
}

// access uses key as the store does, and reports a hit.
func (f fixture) access(key Key, size int64) bool {
	if e := f.Get(key); e != nil {
		e.Release()
		return true
	}
	if e := f.Offer(key, size); e != nil {
		e.Publish()
		e.Release()
	}
	return false
}

func (f fixture) wantLedger(used, reserved int64) {
	f.t.Helper()
	if u, r := f.ram.Used(), f.ram.Reserved.Load(); u != used || r != reserved {
		f.t.Errorf("%d bytes used and %d reserved, want %d and %d", u, r, used, reserved)
	}
}

func (f fixture) wantHas(want bool, keys ...Key) {
	f.t.Helper()
	for _, key := range keys {
		if f.Has(key) != want {
			f.t.Errorf("Has(%d) is %v", key, !want)
		}
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
