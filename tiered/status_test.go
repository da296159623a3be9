package tiered_test

import (
	"slices"
	"testing"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

func TestStatusFollowsAModelThroughTheTiers(t *testing.T) {
	r := newRig(t, transformer(t, 64<<10, 3, 100), tiered.Options{Device: "sim", VRAM: 32 << 20, RAM: 64 << 20})
	expect := func(tier stats.Tier, asleep bool) {
		t.Helper()
		var model, group [3]int64
		m := r.store.Status().Models[0]
		if model[tier] = r.bytes; m.Path != r.path || m.Asleep != asleep || m.Bytes != r.bytes || m.VRAMBytes != model[stats.VRAM] || m.RAMBytes != model[stats.RAM] {
			m.Groups = nil
			t.Fatalf("want %d bytes in %s, got %+v", r.bytes, tier, m)
		}
		for i, want := range r.model.Info().Groups {
			g := m.Groups[i]
			if group[tier] = want.Bytes; g.Name != want.Name || g.Bytes != want.Bytes || g.Expert != want.Expert || g.Tier != tier ||
				g.VRAMBytes != group[stats.VRAM] || g.RAMBytes != group[stats.RAM] {
				t.Fatalf("want %+v in %s, got %+v", want, tier, g)
			}
		}
	}
	expect(stats.NVMe, false)
	noError(t, r.model.Sleep(t.Context(), stats.RAM))
	expect(stats.RAM, true)
	noError(t, r.model.Wake(t.Context()))
	expect(stats.VRAM, false)
	noError(t, r.model.Sleep(t.Context(), stats.NVMe))
	expect(stats.NVMe, true)
	noError(t, r.model.Unload(t.Context()))
	if models := r.store.Status().Models; len(models) > 0 {
		t.Errorf("%d models after Unload", len(models))
	}
}

func TestStatusShowsPinsHoldersAndASharedBlock(t *testing.T) {
	const block, size = 64 << 10, 96 << 10
	r := newRig(t, evenLayers(t, 3, size), tiered.Options{Device: "none", RAM: 1 << 20})
	noError(t, r.model.Pin(t.Context(), layer(0)))
	if g := r.store.Status().Models[0].Groups; !g[0].Pinned || g[0].Tier != stats.RAM || g[0].RAMBytes != size ||
		g[1].Pinned || g[1].Tier != stats.NVMe || g[1].RAMBytes != 2*block-size {
		t.Errorf("got %+v", g)
	}
	r.hold(layer(0), layer(2))
	r.hold(layer(2))
	r.another().hold(layer(2))
	for i, want := range [][]string{{"consumer 1"}, nil, {"consumer 1", "consumer 3"}} {
		if got := r.store.Status().Models[0].Groups[i].Holders; !slices.Equal(got, want) {
			t.Errorf("%s is held by %q, want %q", layer(i), got, want)
		}
	}
}

func BenchmarkStatus(b *testing.B) {
	store, err := tiered.Open(tiered.Options{Device: "sim"})
	noError(b, err)
	defer store.Close()
	_, err = store.Load(b.Context(), transformer(b, 2<<10, 60, 500).path)
	noError(b, err)
	for b.Loop() {
		store.Status()
	}
}
