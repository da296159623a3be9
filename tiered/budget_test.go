package tiered_test

import (
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/tiered"
)

func TestRAMBudgetsSetAtOnceFailNoRead(t *testing.T) {
	r := newRig(t, evenLayers(t, 1, 4096), tiered.Options{Device: "sim", VRAM: unit, RAM: 64 << 20})
	l := r.hold(layer(0))
	var all errgroup.Group
	for _, budget := range []int64{leastRAM, leastRAM, 64 << 20, 64 << 20} {
		all.Go(func() error {
			for range 200 {
				if err := r.store.SetRAM(t.Context(), budget); err != nil {
					return err
				}
				if err := r.verify(t.Context(), l); err != nil {
					return err
				}
			}
			return nil
		})
	}
	noError(t, all.Wait())
	noError(t, r.store.SetRAM(t.Context(), 64<<20))
}
