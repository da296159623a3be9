package bench

import (
	"context"
	"errors"
	"os"
	"time"
)

// withPacks runs do with the model packed, in a cache folder of its own.
func (s *suite) withPacks(ctx context.Context, do func() error) (err error) {
	if s.packs, err = os.MkdirTemp("", "tierstore-bench-"); err != nil {
		return err
	}
	defer func() { err, s.packs = errors.Join(err, os.RemoveAll(s.packs)), "" }()
	err = s.withEngine(ctx, s.roomy(), s.roomy(), func(e *engine) error { return e.model.Pack(ctx, nil) })
	if err != nil {
		return err
	}
	return do()
}

// packed is fromRAM and warmLoad with packing. Speeds are of raw bytes.
func (s *suite) packed(ctx context.Context) error {
	return s.withPacks(ctx, func() error {
		if err := s.withEngine(ctx, s.info.Bytes/4, s.roomy(), func(e *engine) error { return e.streamPacked(ctx) }); err != nil {
			return err
		}
		return s.compare(Result{Name: "page cache to VRAM, first load, packed", Unit: "GB/s", Against: onePinnedCopy},
			s.linkSpeed, func() (float64, error) { return s.firstLoad(ctx) })
	})
}

func (e *engine) streamPacked(ctx context.Context) error {
	if err := e.model.Pack(ctx, nil); err != nil { // waits for the decoder
		return err
	}
	if _, _, err := e.passes(ctx, warmUpPasses, 0); err != nil {
		return err
	}
	var share float64
	err := e.compare(Result{Name: "RAM tier to VRAM, packed", Unit: "GB/s", Against: onePinnedCopy}, e.quietLink,
		func() (float64, error) {
			if _, err := e.pass(ctx, 0); err != nil {
				return 0, err
			}
			before := e.store.Stats()
			seconds, uploaded, err := e.passes(ctx, timedPasses, 0)
			// In a steady state, each raw byte that arrives replaces one.
			raw := float64(e.store.Stats().Sub(before).VRAMBytesEvicted) / timedPasses
			share = uploaded / max(raw, 1)
			return raw / gigabyte / seconds, err
		})
	if err != nil {
		return err
	}
	e.add(Result{Name: "packed size on the link", Value: share})
	if s := e.store.Stats(); s.DispatchDeviceTime > 0 {
		speed := 2 * float64(s.ElementsLaunched) / gigabyte / (float64(s.DispatchDeviceTime) / float64(time.Second))
		e.add(Result{Name: "decoding alone", Unit: "GB/s", Value: speed})
	}
	return nil
}
