package bench

import (
	"context"
	"time"

	"github.com/tierstore/tierstore/stats"
)

func (s *suite) wake(ctx context.Context) error {
	return s.withEngine(ctx, s.roomy(), s.roomy(), func(e *engine) error {
		err := s.compare(Result{Name: "wake from RAM", Unit: "GB/s", Against: onePinnedCopy}, s.linkSpeed,
			func() (float64, error) {
				if err := e.model.Sleep(ctx, stats.RAM); err != nil {
					return 0, err
				}
				began := time.Now()
				err := e.model.Wake(ctx)
				return float64(s.info.Bytes) / gigabyte / time.Since(began).Seconds(), err
			})
		if err != nil {
			return err
		}
		return e.shrink(ctx)
	})
}

// shrink halves what the store holds, and asks the driver what came free.
func (e *engine) shrink(ctx context.Context) error {
	before, _, err := e.Device.Memory()
	if err != nil {
		return err
	}
	used := e.store.Stats().VRAMUsed
	if err := e.store.SetVRAM(ctx, used/2); err != nil {
		return err
	}
	after, _, err := e.Device.Memory()
	e.bounded("VRAM freed by a shrink, by the driver", "MiB", float64(after-before)/mebibyte, "the shrink", float64(used-used/2)/mebibyte)
	return err
}
