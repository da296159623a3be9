package tiered_test

import (
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/tierstore/tierstore/tiered"
)

// Whoever ousts a table may wait for it to close, while holding the very leases that it waits behind.
func TestATableThatYieldsStopsWaitingForRoomWhenItIsOusted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := smallTable(t, 256*unit)
		group := func(l, e int) string { return fmt.Sprintf("%s.experts.%d", layer(l), e) }
		held := r.acquire(group(0, 0), group(0, 1), group(0, 2), group(0, 3), group(0, 4))
		first := r.another().request(group(1, 0), group(1, 1), group(1, 2), group(1, 3), group(1, 4), group(1, 5), group(1, 6), group(1, 7))
		made := make(chan error, 1)
		go func() {
			made <- errorOf(r.another().consumer.ExpertTable(t.Context(), r.model, tiered.TableOptions{Yield: true, VRAM: 10 * unit}))
		}()
		if settle(); len(made) > 0 {
			t.Fatalf("the table did not wait in line: %v", <-made)
		}
		last := r.another().request(group(2, 0))
		if len(made) == 0 {
			t.Error("the table still waits")
		}
		noError(t, held.Release())
		wantError(t, <-made, tiered.ErrBusy, "others need the memory")
		first.finish()
		last.finish()
	})
}
