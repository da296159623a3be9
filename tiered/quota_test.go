package tiered_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/tierstore/tierstore/tiered"
)

// withQuota returns a server with room for eight layers, and a client that may have three.
func withQuota(t *testing.T) (served, *rig) {
	f := evenLayers(t, 12, unit)
	server := newServed(t, f, tiered.Options{Device: "sim", VRAM: 8 * unit, RAM: ampleRAM, ClientVRAM: 3 * unit})
	return server, server.client(f)
}

func TestWhatCanNeverFitAQuotaIsRefused(t *testing.T) {
	server, client := withQuota(t)
	ctx := t.Context()
	err := client.try(ctx, layer(0), layer(1), layer(2), layer(3))
	wantError(t, err, tiered.ErrTooLarge, "quota of 192 KiB", "262144 bytes", "--client-vram")
	if e, _ := errors.AsType[*tiered.TooLargeError](err); e.Budget != 3*unit || e.Needed != 4*unit {
		t.Errorf("got %+v", e)
	}
	wantError(t, client.model.Pin(ctx), tiered.ErrTooLarge, "quota")
	noError(t, client.model.Pin(ctx, layer(0), layer(1)))
	wantError(t, client.try(ctx, layer(2), layer(3)), tiered.ErrTooLarge, "unpin")
	client.use(layer(0), layer(1), layer(2))
	noError(t, client.model.Wake(ctx))
	if budget, err := client.store.Budget(ctx); budget != 3*unit || err != nil {
		t.Errorf("its budget is %d: %v", budget, err)
	}
	if got := server.store.Status().Clients[0]; got.QuotaBytes != 3*unit || got.HeldBytes != 2*unit {
		t.Errorf("got %+v", got)
	}
	noError(t, client.store.Close())
	if s := server.store.Stats(); s.VRAMPinned != 0 {
		t.Errorf("its pins outlast it: %v", s)
	}
}

func TestAClientMakesRoomFromItsOwnWeights(t *testing.T) {
	server, greedy := withQuota(t)
	modest := server.client(evenLayers(t, 3, unit))
	modest.pass()
	for range 4 {
		greedy.pass()
	}
	models := server.store.Status().Models
	if own, others := models[0].VRAMBytes, models[1].VRAMBytes; own > 3*unit || others != 3*unit {
		t.Errorf("it has %d bytes in VRAM, and the other client %d", own, others)
	}
}

func TestAClientAtItsQuotaHoldsUpNoOther(t *testing.T) {
	server, client := withQuota(t)
	ctx := t.Context()
	full := client.acquire(layer(0), layer(1), layer(2))
	wantError(t, client.try(ctx, layer(3)), tiered.ErrBusy, "quota") // nobody else could release for it

	second := client.another()
	brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	wantError(t, second.try(brief, layer(3)), context.DeadlineExceeded)
	waited := make(chan error, 1)
	go func() { waited <- second.try(ctx, layer(3)) }()
	server.client(evenLayers(t, 5, unit)).pass()
	server.pass()
	if len(waited) > 0 {
		t.Fatalf("it did not wait: %v", <-waited)
	}
	noError(t, full.Release())
	noError(t, <-waited)
}

func TestAClientTakesOnlyItsOwnPinsWithIt(t *testing.T) {
	server, first := withQuota(t)
	second, ctx := server.client(first.fixture), t.Context()
	noError(t, first.model.Pin(ctx, layer(0), layer(1), layer(2)))
	noError(t, errors.Join(server.model.Pin(ctx, layer(0)), second.model.Pin(ctx, layer(1))))
	if got := server.store.Status().Clients[1].HeldBytes; got != unit {
		t.Errorf("the second client is charged %d bytes for its pin", got)
	}
	for i, leaving := range []*rig{first, second} {
		noError(t, leaving.store.Close())
		if got, want := server.store.Stats().VRAMPinned, int64(2-i)*unit; got != want {
			t.Errorf("when %d have left, %d bytes are pinned, and not %d", i+1, got, want)
		}
	}
}

func TestUnpinEndsEverybodysPin(t *testing.T) {
	server, client := withQuota(t)
	noError(t, errors.Join(client.model.Pin(t.Context(), layer(0)), server.model.Pin(t.Context(), layer(0)), server.model.Unpin()))
	if s := server.store.Status(); s.Stats.VRAMPinned != 0 || s.Clients[0].HeldBytes != 0 {
		t.Errorf("%d bytes are pinned, and the client has %+v", s.Stats.VRAMPinned, s.Clients[0])
	}
}
