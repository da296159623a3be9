package tiered_test

import (
	"errors"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// A model of many small groups, which has blocks of 64 KiB unless it streams.
const (
	smallGroups, smallGroup = 64, 300_000
	narrowBlock, wideBlock  = 64 << 10, 512 << 10
	streamingBudget         = 32 * wideBlock
)

func wideRig(t *testing.T, f *fixture, socket string) *rig {
	t.Helper()
	r := newRig(t, f, tiered.Options{Device: "sim", VRAM: streamingBudget, RAM: 64 << 20, Socket: socket})
	r.pass()
	r.pass()
	r.expectBlocks(wideBlock)
	return r
}

// expectBlocks tells their size by what a lease of the first group holds.
func (r *rig) expectBlocks(size int64) {
	r.t.Helper()
	l := r.acquire(layer(0))
	held := r.store.Stats().VRAMLeased
	noError(r.t, errors.Join(r.verify(r.t.Context(), l), l.Release()))
	if want := (smallGroup + size - 1) / size * size; held != want {
		r.t.Errorf("a lease holds %d bytes, and in blocks of %d would hold %d", held, size, want)
	}
}

func (r *rig) address(group string) tiered.Tensor {
	r.t.Helper()
	l := r.acquire(group)
	tensor, err := l.Tensor(group + ".weight")
	noError(r.t, errors.Join(err, l.Release()))
	return tensor
}

func TestWideBlocksFailNoRequest(t *testing.T) {
	f := evenLayers(t, smallGroups, smallGroup)
	var scattered []string // which touch every wide block
	for i := 0; i < smallGroups; i += 2 {
		scattered = append(scattered, layer(i))
	}
	roomy := newRig(t, f, tiered.Options{Device: "sim", VRAM: 4 * streamingBudget})
	roomy.expectBlocks(narrowBlock)
	least := roomy.model.LeastBudget()

	for name, cramp := range map[string]func(*rig){
		"the least budget": func(r *rig) {
			if got := r.model.LeastBudget(); got != least {
				r.t.Errorf("the least budget is %d, and %d for a model that fits", got, least)
			}
			noError(r.t, r.store.SetVRAM(r.t.Context(), least))
			r.pass()
			noError(r.t, r.store.SetVRAM(r.t.Context(), streamingBudget))
		},
		"a budget that is lowered under a lease": func(r *rig) {
			l := r.acquire(layer(1))
			wantError(r.t, r.store.SetVRAM(r.t.Context(), least), tiered.ErrLeased)
			noError(r.t, errors.Join(r.verify(r.t.Context(), l), l.Release()))
			r.pass()
			noError(r.t, r.store.SetVRAM(r.t.Context(), streamingBudget))
		},
		"a lease of scattered groups": func(r *rig) { r.use(scattered...) },
		"scattered pins":              func(r *rig) { noError(r.t, errors.Join(r.model.Pin(r.t.Context(), scattered...), r.model.Unpin())) },
		"a second try after ErrBusy": func(r *rig) {
			for _, want := range []error{tiered.ErrBusy, nil} {
				first := r.acquire(scattered[0])
				if err := errors.Join(r.try(r.t.Context(), scattered[1:]...), first.Release()); !errors.Is(err, want) {
					r.t.Fatalf("got %v, want %v", err, want)
				}
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := wideRig(t, f, "")
			before := r.address(layer(7)).Ptr
			cramp(r)
			r.expectBlocks(narrowBlock)
			r.pass()
			noError(t, errors.Join(r.store.Audit(), r.model.Sleep(t.Context(), stats.RAM)))
			if after := r.address(layer(7)).Ptr; after != before {
				t.Errorf("a tensor has moved from %#x to %#x", before, after)
			}
		})
	}
}

func TestWideBlocksStayWhileTheyFit(t *testing.T) {
	r := wideRig(t, evenLayers(t, smallGroups, smallGroup), "")
	noError(t, errors.Join(r.store.SetVRAM(t.Context(), streamingBudget/2), r.model.Sleep(t.Context(), stats.RAM)))
	if m := r.store.Status().Models[0]; m.RAMBytes != r.bytes || m.Groups[5].RAMBytes != smallGroup {
		t.Errorf("asleep, it has %d of %d bytes in RAM, and of a group %d", m.RAMBytes, r.bytes, m.Groups[5].RAMBytes)
	}
	r.pass()
	r.expectBlocks(wideBlock)
	noError(t, r.store.SetVRAM(t.Context(), streamingBudget))
}

func TestAClientSharesAModelThatHadWideBlocks(t *testing.T) {
	f := evenLayers(t, smallGroups, smallGroup)
	for copies, leased := range map[int]bool{1: false, 2: true} {
		socket := shortSocket(t)
		r := wideRig(t, f, socket)
		if leased {
			r.hold(layer(3))
		}
		client := *r
		client.store = connectTo(t, r.store, socket)
		var err error
		client.model, err = client.store.Load(t.Context(), f.path)
		noError(t, err)
		client.another().pass()
		if r.pass(); len(r.store.Status().Models) != copies {
			t.Errorf("leased %t: the server has %d models, want %d", leased, len(r.store.Status().Models), copies)
		}
	}
}

func TestBlocksNarrowUnderRunningConsumers(t *testing.T) {
	r := wideRig(t, evenLayers(t, smallGroups, smallGroup), "")
	var running errgroup.Group
	halfway := make(chan struct{})
	for n := range 3 {
		own := r.another()
		running.Go(func() (err error) {
			for i := 0; i < 2*smallGroups && err == nil; i++ {
				if n == 0 && i == smallGroups/2 {
					close(halfway)
				}
				err = errors.Join(own.try(t.Context(), layer((i+20*n)%smallGroups)), r.store.Audit())
				r.store.Status()
			}
			return err
		})
	}
	<-halfway
	if err := r.store.SetVRAM(t.Context(), r.model.LeastBudget()); !errors.Is(err, tiered.ErrLeased) {
		noError(t, err)
	}
	noError(t, running.Wait())
	r.expectBlocks(narrowBlock)
	noError(t, r.store.SetVRAM(t.Context(), streamingBudget))
}
