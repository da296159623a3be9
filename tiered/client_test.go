package tiered_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"testing"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

// shortSocket keeps within Linux's limit on a socket's path, which a test's own folder may not.
func shortSocket(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "ts") //nolint:usetesting // see above
	noError(t, err)
	t.Cleanup(func() { noError(t, os.RemoveAll(dir)) })
	return filepath.Join(dir, "s")
}

func connectTo(t *testing.T, server *tiered.Store, socket string) *tiered.Store {
	t.Helper()
	client, err := tiered.ConnectOn(t.Context(), socket, "", server.Device())
	noError(t, err)
	t.Cleanup(func() { noError(t, client.Close()) })
	return client
}

// served is a rig whose store listens.
type served struct {
	*rig
	socket string
}

func newServed(t *testing.T, f *fixture, opts tiered.Options) served {
	t.Helper()
	opts.Socket = shortSocket(t)
	return served{newRig(t, f, opts), opts.Socket}
}

// client returns a rig on a new connection, with the fixture loaded.
func (s served) client(f *fixture) *rig {
	s.t.Helper()
	r := &rig{fixture: f, t: s.t, dev: s.dev, store: connectTo(s.t, s.store, s.socket)}
	var err error
	r.model, err = r.store.Load(s.t.Context(), f.path)
	noError(s.t, err)
	return r.another()
}

func TestClientsShareOneCopyThatOutlastsThem(t *testing.T) {
	f := transformer(t, 64<<10, 4, 3)
	server := newServed(t, f, tiered.Options{Device: "sim"})
	first := server.client(f)
	first.pass()
	loaded := server.store.Stats()
	noError(t, errors.Join(first.consumer.Close(), first.store.Close()))

	second := server.client(f)
	second.pass()
	server.pass()
	if now := second.store.Stats(); now.BytesUploaded != loaded.BytesUploaded || now.VRAMUsed != loaded.VRAMUsed || len(server.store.Status().Models) != 1 {
		t.Errorf("a second client took more than the first had left:\n%v\n%v", loaded, now)
	}
}

func TestAResidentModelCostsNoCall(t *testing.T) {
	f := evenLayers(t, 4, 64<<10)
	server := newServed(t, f, tiered.Options{Device: "sim"})
	client := server.client(f)
	client.pass()
	before := client.store.Stats()
	for i := range 4 {
		l := client.consumer.TryAcquire(client.model, layer(i))
		if l == nil {
			t.Fatalf("%s needs a call", layer(i))
		}
		noError(t, errors.Join(f.verify(t.Context(), l), l.Release()))
	}
	if hits := client.store.Stats().Sub(before).VRAMHits; hits != 4 {
		t.Errorf("%d hits were counted, want 4", hits)
	}
}

func TestWhatAClientOnlyKeepsIsRecalled(t *testing.T) {
	const size = 64 << 10
	a, b := evenLayers(t, 8, size), evenLayers(t, 2, 16*size) // whose blocks are of another size
	server := newServed(t, b, tiered.Options{Device: "sim", VRAM: 16 * size})
	client := server.client(a)
	for name, takeRoom := range map[string]func(){
		"another model": server.pass,
		"sleep":         func() { noError(t, client.model.Sleep(t.Context(), stats.NVMe)) },
		"a shrink": func() {
			noError(t, server.store.SetVRAM(t.Context(), size))
			noError(t, server.store.SetVRAM(t.Context(), 16*size))
		},
	} {
		noError(t, server.model.Sleep(t.Context(), stats.NVMe))
		client.pass()
		takeRoom()
		if l := client.consumer.TryAcquire(client.model, layer(0)); l != nil {
			t.Errorf("after %s, the client still keeps a lease", name)
			noError(t, l.Release())
		}
	}
	client.pass()
}

func TestKeptLeasesEndByGroupAndByConsumer(t *testing.T) {
	const size = 64 << 10
	a, b := evenLayers(t, 4, size), evenLayers(t, 3, size)
	server := newServed(t, a, tiered.Options{Device: "sim", VRAM: 4 * size})
	first := server.client(a)
	first.use(layer(0), layer(1), layer(2), layer(3))
	second := first.another()
	second.hold(layer(0))
	first.hold(layer(0))
	first.with(b).use(layer(0), layer(1), layer(2))
	second.hold(layer(1), layer(2), layer(3))
	wantError(t, second.with(b).try(t.Context(), layer(0)), tiered.ErrBusy)
}

func TestAClientNeverSteersAnotherModelOfItsName(t *testing.T) {
	server := newServed(t, evenLayers(t, 1, 64<<10), tiered.Options{Device: "sim"})
	client := server.client(server.fixture)
	noError(t, server.model.Unload(t.Context()))
	server.with(evenLayers(t, 2, 64<<10))
	wantError(t, client.model.Pin(t.Context()), tiered.ErrClosed)
}

func TestAClientCannotWriteToALease(t *testing.T) {
	f := evenLayers(t, 1, 64<<10)
	w, err := newServed(t, f, tiered.Options{Device: "none"}).client(f).hold(layer(0)).Tensor(layer(0) + ".weight")
	noError(t, err)
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if recover() == nil {
			t.Error("the write went through")
		}
	}()
	w.Ptr.Host(1)[0]++
}

func TestErrorsCrossTheSocket(t *testing.T) {
	const size = 64 << 10
	f := evenLayers(t, 4, size)
	server := newServed(t, f, tiered.Options{Device: "sim", VRAM: 2 * size})
	client := server.client(f)
	err := client.try(t.Context(), layer(0), layer(1), layer(2))
	if tooLarge, ok := errors.AsType[*tiered.TooLargeError](err); !ok || tooLarge.Needed != 3*size {
		t.Errorf("got %v, want the least budget", err)
	}
	held := client.acquire(layer(0), layer(1))
	wantError(t, client.try(t.Context(), layer(2)), tiered.ErrBusy, "pid "+strconv.Itoa(os.Getpid()))
	wantError(t, client.model.Unload(t.Context()), tiered.ErrLeased, layer(0))
	wantError(t, server.model.Unload(t.Context()), tiered.ErrLeased, layer(0))

	ctx, cancel := context.WithCancel(t.Context())
	waiting := make(chan error)
	other := client.another()
	go func() { waiting <- other.try(ctx, layer(3)) }()
	cancel()
	wantError(t, <-waiting, context.Canceled)
	noError(t, held.Release())
	client.pass()

	noError(t, server.model.Unload(t.Context()))
	wantError(t, client.try(t.Context(), layer(0)), tiered.ErrClosed, "unloaded")
	_, err = tiered.Connect(t.Context(), server.socket+"2")
	wantError(t, err, tiered.ErrDisconnected, "tierctl serve")
}

func TestAModelLoadedOnlyForItsHeadersLeavesTheServer(t *testing.T) {
	server := newServed(t, evenLayers(t, 1, 64<<10), tiered.Options{Device: "none"})
	noError(t, server.client(evenLayers(t, 2, 64<<10)).model.Unload(t.Context()))
	eventually(t, "the model is unloaded", func() bool { return len(server.store.Status().Models) == 1 })
}

func TestTheSocketOpensToAGroup(t *testing.T) {
	server := newServed(t, evenLayers(t, 1, 64<<10), tiered.Options{Device: "none", SocketGroup: strconv.Itoa(os.Getegid())})
	info, err := os.Stat(server.socket)
	noError(t, err)
	if info.Mode().Perm() != 0o660 {
		t.Errorf("the socket has mode %v", info.Mode())
	}
	_, err = tiered.Open(tiered.Options{Device: "none", Socket: shortSocket(t), SocketGroup: "no such group"})
	wantError(t, err, tiered.ErrArgument, "no such group")
}

func TestAGPUIsMatchedByItsUUID(t *testing.T) {
	_, err := vram.OpenLike(vram.Info{Name: "cuda:0", UUID: "00000000000000000000000000000001"})
	wantError(t, err, tiered.ErrNoDevice)
}
