package tiered_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/tiered"
)

// daemon is a server with no model of its own.
func daemon(t *testing.T) served {
	socket := shortSocket(t)
	store, err := tiered.Open(tiered.Options{Device: "sim", Socket: socket, CacheDir: t.TempDir()})
	noError(t, err)
	t.Cleanup(func() { noError(t, store.Close()) })
	return served{&rig{t: t, store: store, dev: store.Device()}, socket}
}

func (s served) expectModels(n int) {
	s.t.Helper()
	eventually(s.t, "the server has the right models", func() bool { return len(s.store.Status().Models) == n })
}

// replace renames a checkpoint of other bytes over f's.
func replace(t *testing.T, f *fixture, seed uint64) *fixture {
	next := writeFixture(t, seed, f.tensors...)
	noError(t, os.Rename(next.path, f.path))
	next.path = f.path
	return next
}

func TestASupersededVersionGoesWithItsLastClient(t *testing.T) {
	f, server := evenLayers(t, 4, 64<<10), daemon(t)
	warmed, err := server.store.LoadWith(t.Context(), f.path, tiered.LoadOptions{ForClients: true})
	noError(t, errors.Join(err, warmed.Pin(t.Context())))
	faithful := server.client(f)
	for version := range uint64(5) {
		f = replace(t, f, 100+version)
		client := server.client(f)
		client.pass()
		noError(t, errors.Join(client.model.Pin(t.Context()), client.model.Unload(t.Context())))
	}
	server.expectModels(2)
	faithful.pass()
	noError(t, faithful.model.Unload(t.Context()))
	server.expectModels(1)
	eventually(t, "only the last version is pinned", func() bool { return server.store.Stats().VRAMPinned == f.bytes })
}

func TestADeletedCheckpointGoesWhenTheNextComes(t *testing.T) {
	old, server := evenLayers(t, 4, 64<<10), daemon(t)
	client := server.client(old)
	client.pass()
	noError(t, errors.Join(client.model.Unload(t.Context()), os.Remove(old.path)))
	server.client(evenLayers(t, 3, 64<<10)).pass()
	server.expectModels(1)
}

func TestTheProgramsOwnModelIsNeverTakenFromIt(t *testing.T) {
	f := evenLayers(t, 4, 64<<10)
	server := newServed(t, f, tiered.Options{Device: "sim"})
	client := server.client(replace(t, f, 9))
	client.pass()
	noError(t, errors.Join(client.consumer.Close(), client.store.Close()))
	server.pass()
}

func TestAPinnedModelMakesWayForItsClientsGroups(t *testing.T) {
	f, server := evenLayers(t, 4, 64<<10), daemon(t)
	warmed, err := server.store.LoadWith(t.Context(), f.path, tiered.LoadOptions{ForClients: true, Priority: 3})
	noError(t, errors.Join(err, warmed.Pin(t.Context())))

	client := server.client(f) // looks at the headers first, as from_pretrained does
	var groups []tiered.Group
	for _, tensor := range slices.Backward(f.tensors) {
		groups = append(groups, tiered.Group{Name: tensor.Name, Parts: []tiered.Part{{Tensor: tensor.Name}}})
	}
	client.model, err = client.store.LoadWith(t.Context(), f.path, tiered.LoadOptions{Groups: groups})
	noError(t, err)
	client.pass()
	eventually(t, "the pin is passed on", func() bool { return server.store.Stats().VRAMPinned == f.bytes })
	if now := server.store.Status(); now.Stats.VRAMPeak != f.bytes || now.Models[1].Priority != 3 {
		t.Errorf("a model of %d bytes: %+v", f.bytes, now)
	}
}

func TestASlowOriginHoldsUpNoOtherLoad(t *testing.T) {
	f := evenLayers(t, 2, 64<<10)
	data, err := os.ReadFile(f.path)
	noError(t, err)
	origintest.NewHub(t, map[string][]byte{"model.safetensors": data})
	hub, err := url.Parse(os.Getenv("HF_ENDPOINT"))
	noError(t, err)
	asked, resume := make(chan struct{}, 64), make(chan struct{})
	slow := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked <- struct{}{}
		<-resume
		httputil.NewSingleHostReverseProxy(hub).ServeHTTP(w, r)
	}))
	defer slow.Close()
	defer close(resume)
	t.Setenv("HF_ENDPOINT", slow.URL)

	server := daemon(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	other, err := control.Dialer{Versions: wire.Versions}.Dial(ctx, server.socket)
	noError(t, err)
	defer other.Close()
	theirs, ours, err := os.Pipe()
	noError(t, errors.Join(err, other.Call(ctx, wire.Borrow, nil, nil, theirs), theirs.Close()))
	defer ours.Close()
	go func() {
		_ = other.Call(ctx, wire.Attach, map[string]string{"path": "hf://org/name", "digest": "some"}, nil)
	}()
	select {
	case <-asked:
	case <-ctx.Done():
		t.Fatal("the server never asked the hub")
	}
	_, err = connectTo(t, server.store, server.socket).Load(ctx, f.path)
	noError(t, err)
}

func TestBudgetIsTheTopTiers(t *testing.T) {
	for device, want := range map[string]int64{"sim": 1 << 20, "none": 8 << 20} {
		server := newServed(t, evenLayers(t, 1, 64), tiered.Options{Device: device, VRAM: 1 << 20, RAM: 8 << 20})
		for _, store := range []*tiered.Store{server.store, connectTo(t, server.store, server.socket)} {
			if got, err := store.Budget(t.Context()); got != want || err != nil {
				t.Errorf("on %s: got %d, %v; want %d", device, got, err, want)
			}
		}
	}
}
