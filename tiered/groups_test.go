package tiered_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func slice(tensor string, dim int, start, stop int64) tiered.Part {
	return tiered.Part{Tensor: tensor, Slice: &tiered.Slice{Dim: dim, Start: start, Stop: stop}}
}

func TestDefinedGroups(t *testing.T) {
	f := writeFixture(t, 1, u8("tied", 70_001), u8("fused", 4, 100, 163), u8("unused", 9))
	groups := []tiered.Group{
		{Name: "in", Parts: []tiered.Part{{Tensor: "tied"}}},
		{Name: "columns", Parts: []tiered.Part{slice("fused", 2, 80, 163), slice("fused", 1, 0, 50)}},
		{Name: "expert", Expert: true, Parts: []tiered.Part{slice("fused", 0, 3, 4), slice("tied", 0, 5, 5)}},
		{Name: "out", Parts: []tiered.Part{slice("fused", 0, 1, 2), {Tensor: "tied"}}},
		{Name: "nothing"},
	}
	r := newRig(t, f, tiered.Options{Device: "sim", VRAM: 3 * unit, RAM: leastRAM}, groups...)
	for _, g := range slices.Concat(groups, groups) {
		l := r.acquire(g.Name)
		tensors := slices.Collect(l.Tensors())
		if len(tensors) != len(g.Parts) {
			t.Fatalf("%s has %d tensors, want %d", l, len(tensors), len(g.Parts))
		}
		for i, tensor := range tensors {
			noError(t, verifyTensor(t.Context(), l, tensor, f.part(g.Parts[i])))
			if s := g.Parts[i].Slice; s != nil && tensor.Shape[s.Dim] != s.Stop-s.Start {
				t.Errorf("the slice %v has the shape %v", *s, tensor.Shape)
			}
		}
		noError(t, l.Release())
	}

	l := r.hold("in", "out", "columns", "in")
	tied, err := l.Tensor("tied") // no error: both groups have it at one address
	noError(t, err)
	noError(t, verifyTensor(t.Context(), l, tied, f.data["tied"]))
	_, err = l.Tensor("fused")
	wantError(t, err, tiered.ErrArgument, "Tensors")
	_, err = l.Tensor("unused")
	wantError(t, err, tiered.ErrNotFound, "unused")
}

func TestBadArguments(t *testing.T) {
	opts := tiered.Options{Device: "sim", VRAM: unit, RAM: leastRAM}
	r := newRig(t, evenLayers(t, 1, 100), opts)
	stranger := newRig(t, r.fixture, opts)
	ctx, whole := t.Context(), tiered.Part{Tensor: "layers.0.weight"}
	l := r.hold(layer(0))
	tensor, err := l.Tensor(whole.Tensor)
	noError(t, err)
	moved := tensor
	moved.Ptr += 256
	load := func(groups ...tiered.Group) error {
		return errorOf(r.store.LoadWith(ctx, r.path, tiered.LoadOptions{Groups: groups}))
	}
	copyTo := func(target tiered.Target) error { return r.consumer.Copy(ctx, r.model, target) }

	for name, err := range map[string]error{
		"no model":              errorOf(r.consumer.Acquire(ctx, nil, layer(0))),
		"another store's model": errorOf(r.consumer.Acquire(ctx, stranger.model, layer(0))),
		"a name in use":         errorOf(r.store.LoadWith(ctx, r.path, tiered.LoadOptions{Name: r.model.Name()})),
		"a nameless group":      load(tiered.Group{}),
		"a repeated group":      load(tiered.Group{Name: "g"}, tiered.Group{Name: "g"}),
		"a slice past the end":  load(tiered.Group{Name: "g", Parts: []tiered.Part{slice(whole.Tensor, 0, 0, 101)}}),
		"a missing dimension":   copyTo(tiered.Target{Part: slice(whole.Tensor, 1, 0, 1)}),
		"a short target":        copyTo(tiered.Target{Part: whole, Host: make([]byte, 99)}),
		"a double target":       copyTo(tiered.Target{Part: whole, Host: make([]byte, 100), Device: 256, Size: 100}),
		"a read past the end":   l.ReadAt(ctx, make([]byte, 2), tensor, 99),
		"a read before it":      l.ReadAt(ctx, make([]byte, 2), tensor, -1),
		"a read elsewhere":      l.ReadAt(ctx, make([]byte, 2), moved, 0),
	} {
		t.Run(name, func(t *testing.T) { wantError(t, err, tiered.ErrArgument) })
	}
	wantError(t, r.try(ctx, "layers.9"), tiered.ErrNotFound, "layers.9", layer(0))
	wantError(t, load(tiered.Group{Name: "g", Parts: []tiered.Part{{Tensor: "absent"}}}), tiered.ErrNotFound, "absent")
}

func errorOf[T any](_ T, err error) error { return err }

func TestADenseGroupKeepsItsAddress(t *testing.T) {
	r := newRig(t, evenLayers(t, 3, unit), tiered.Options{Device: "sim", VRAM: unit, RAM: ampleRAM})
	address := func() vram.Ptr {
		l := r.acquire(layer(1))
		tensor, err := l.Tensor("layers.1.weight")
		noError(t, err)
		noError(t, l.Release())
		return tensor.Ptr
	}
	before := address()
	r.pass()
	if after := address(); after != before {
		t.Errorf("the tensor moved from %#x to %#x", before, after)
	}
}

// uploadsFor uses the groups and returns how many units were uploaded meanwhile. It needs a synctest bubble.
func (r *rig) uploadsFor(groups ...string) uint64 {
	r.t.Helper()
	before := r.store.Stats()
	r.use(groups...)
	settle()
	return r.store.Stats().Sub(before).BytesUploaded / unit
}

func TestPin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, ctx := slotRig(t, 4, 2, vram.SimOptions{}), t.Context()
		wantError(t, r.model.Pin(ctx), tiered.ErrTooLarge)
		noError(t, r.model.Pin(ctx, layer(0)))
		noError(t, r.model.Pin(ctx, layer(0))) // does not nest
		if s := r.store.Stats(); s.VRAMPinned != unit || s.VRAMLeased != 0 || s.BytesUploaded != unit || s.TotalAccesses() != 0 {
			t.Errorf("after pinning one unit: %v", s)
		}
		for i := range 9 {
			r.use(layer(1 + i%3))
		}
		if r.uploadsFor(layer(0)) != 0 {
			t.Error("the pinned group was evicted")
		}
		wantError(t, r.try(ctx, layer(1), layer(2)), tiered.ErrTooLarge, "unpin", "196608")
		noError(t, r.model.Unpin())
		r.use(layer(1), layer(2))
		noError(t, r.model.Pin(ctx, layer(2), layer(3))) // left for Close to undo
	})
}

func TestUnpinServesAWaiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 3, 2, vram.SimOptions{})
		noError(t, r.model.Pin(t.Context(), layer(0)))
		held := r.acquire(layer(1))
		q := r.another().request(layer(2))
		q.mustWait()
		noError(t, r.model.Unpin(layer(0)))
		q.finish()
		noError(t, held.Release())
	})
}

func TestPrefetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 4, 2, vram.SimOptions{})
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		wantError(t, r.consumer.Prefetch(cancelled, r.model, layer(3)), context.Canceled)
		wantError(t, r.consumer.Prefetch(t.Context(), r.model, "absent"), tiered.ErrNotFound)

		// More than fits: the rest follows as room comes free.
		noError(t, r.consumer.Prefetch(t.Context(), r.model, layer(0), layer(1), layer(2), layer(3)))
		for i := range 4 {
			settle()
			r.use(layer(i))
		}
		if s := r.store.Stats(); s.PrefetchHits != 4 || s.VRAMHits != 4 || s.BytesUploaded != 4*unit || s.PrefetchWastedBytes != 0 {
			t.Errorf("after four hinted acquires: %v", s)
		}
	})
}

// The hinted layers.3 finds no room while the hint holds, and must not be fetched once it has lapsed.
func TestHintsLapse(t *testing.T) {
	for name, c := range map[string]struct {
		then    func(*rig)
		fetched uint64
	}{
		"still held": {func(*rig) {}, 1},
		"withdrawn":  {func(r *rig) { noError(r.t, r.consumer.Prefetch(r.t.Context(), r.model)) }, 0},
		"ignored": {func(r *rig) {
			for range 8 {
				r.use(layer(0))
			}
		}, 0},
		"overtaken by a later hint": {func(r *rig) {
			noError(r.t, r.consumer.Prefetch(r.t.Context(), r.model, layer(0)))
			r.use(layer(0))
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := slotRig(t, 4, 1, vram.SimOptions{})
				held := r.acquire(layer(0))
				noError(t, r.consumer.Prefetch(t.Context(), r.model, layer(3)))
				c.then(r)
				noError(t, held.Release())
				settle()
				if s := r.store.Stats(); s.PrefetchRequests != c.fetched || s.LayersLoaded != 1+c.fetched {
					t.Errorf("want %d fetched ahead: %v", c.fetched, s)
				}
			})
		})
	}
}
