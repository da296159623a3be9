package tiered_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestMain(m *testing.M) {
	playRole()
	goleak.VerifyTestMain(m)
}

func noError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError checks an error's kind, and that its message has each of the words.
func wantError(t testing.TB, err, kind error, words ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got the error %v, want %v", err, kind)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("the error %q lacks %q", err, word)
		}
	}
}

// onDevices runs a test on the simulator, on a GPU if there is one, and on any others named.
// On each it runs twice: the second time, its rigs lease through a socket.
func onDevices(t *testing.T, test func(*testing.T, vram.Device), others ...string) {
	var names []string
	for _, name := range append([]string{"sim", "cuda:0"}, others...) {
		names = append(names, name, name+connected)
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			dev, err := vram.Open(strings.TrimSuffix(name, connected))
			if errors.Is(err, vram.ErrNoDevice) {
				t.Skip(err)
			}
			noError(t, err)
			t.Cleanup(func() { noError(t, dev.Close()) }) // the simulator reports leaks
			test(t, dev)
		})
	}
}

const connected = ",connected"

// rig is a store with one model and one consumer. When the test ends, the store
// must close cleanly, have kept its budgets, and hold nothing.
type rig struct {
	*fixture
	t        *testing.T
	dev      vram.Device
	store    *tiered.Store
	model    *tiered.Model
	consumer *tiered.Consumer
	stream   vram.StreamID
}

func newRig(t *testing.T, f *fixture, opts tiered.Options, groups ...tiered.Group) *rig {
	t.Helper()
	if strings.Contains(t.Name(), connected) {
		opts.Socket = shortSocket(t)
	}
	store, err := tiered.Open(opts)
	noError(t, err)
	r := &rig{fixture: f, t: t, dev: store.Device(), store: store}
	t.Cleanup(func() {
		noError(t, store.Close())
		s := store.Stats()
		if s.VRAMPeak > s.VRAMBudget || s.RAMPeak > s.RAMBudget {
			t.Errorf("over budget: %v", s)
		}
		if s.VRAMUsed|s.VRAMLeased|s.VRAMPinned|s.VRAMReserved|s.RAMUsed|s.RAMLeased|s.RAMPinned|s.RAMReserved != 0 {
			t.Errorf("held after Close: %v", s)
		}
	})
	if strings.Contains(t.Name(), connected) {
		r.store = connectTo(t, store, opts.Socket)
	}
	r.model, err = r.store.LoadWith(t.Context(), f.path, tiered.LoadOptions{Groups: groups})
	noError(t, err)
	return r.another()
}

// another returns the rig with a new consumer, on a stream of its own.
func (r *rig) another() *rig {
	r.t.Helper()
	other := *r
	var err error
	other.stream, err = r.dev.NewStream()
	noError(r.t, err)
	other.consumer = r.store.Consumer(other.stream)
	r.t.Cleanup(func() { noError(r.t, errors.Join(other.consumer.Close(), r.dev.DestroyStream(other.stream))) })
	return &other
}

func (r *rig) acquire(groups ...string) *tiered.Lease {
	r.t.Helper()
	l, err := r.consumer.Acquire(r.t.Context(), r.model, groups...)
	noError(r.t, err)
	return l
}

// hold acquires the groups until the test ends.
func (r *rig) hold(groups ...string) *tiered.Lease {
	r.t.Helper()
	l := r.acquire(groups...)
	r.t.Cleanup(func() { noError(r.t, l.Release()) })
	return l
}

// try acquires the groups, checks their bytes and releases them.
func (r *rig) try(ctx context.Context, groups ...string) error {
	l, err := r.consumer.Acquire(ctx, r.model, groups...)
	if err != nil {
		return err
	}
	return errors.Join(r.verify(ctx, l), l.Release())
}

func (r *rig) use(groups ...string) {
	r.t.Helper()
	noError(r.t, r.try(r.t.Context(), groups...))
}

// pass uses every group in turn.
func (r *rig) pass() {
	r.t.Helper()
	for _, g := range r.model.Info().Groups {
		r.use(g.Name)
	}
}

// buffer is an engine's own device memory, with host memory to read it back into.
type buffer struct {
	dev  vram.Device
	ptr  vram.Ptr
	host []byte
}

func newBuffer(t *testing.T, dev vram.Device, size int64) *buffer {
	t.Helper()
	mem, err := vram.Alloc(dev, size)
	noError(t, err)
	host, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	noError(t, err)
	t.Cleanup(func() { noError(t, errors.Join(mem.Free(), unix.Munmap(host))) })
	return &buffer{dev, mem.Ptr, host}
}

// expect compares the first bytes, as the work queued on stream leaves them.
func (b *buffer) expect(stream vram.StreamID, want []byte) error {
	got := b.host[:len(want)]
	if len(got) > 0 {
		if err := errors.Join(b.dev.Download(stream, got, b.ptr), b.dev.Sync(stream)); err != nil {
			return err
		}
	}
	return compare("the engine's buffer", got, want)
}
