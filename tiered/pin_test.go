package tiered_test

import (
	"testing"
	"testing/synctest"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestAPinUnderWayKeepsToABudgetThatShrinks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 2, 2, vram.SimOptions{Link: unit / 10})
		pinned := make(chan error)
		go func() { pinned <- r.model.Pin(t.Context()) }()
		settle()
		shrunk := r.store.SetVRAM(t.Context(), unit)
		wantError(t, <-pinned, tiered.ErrTooLarge)
		wantError(t, shrunk, tiered.ErrLeased)
		if s := r.store.Stats(); s.VRAMPinned != 0 || s.VRAMUsed > unit {
			t.Errorf("the pin overdrew: %v", s)
		}
		noError(t, r.store.SetVRAM(t.Context(), 2*unit))
	})
}
