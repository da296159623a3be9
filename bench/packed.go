package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/tiered"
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
		if err := s.withEngine(ctx, s.info.Bytes/4, s.roomy(), func(e *engine) error { return e.streamPacked(ctx, "") }); err != nil {
			return err
		}
		return s.compare(Result{Name: "page cache to VRAM, first load, packed", Unit: "GB/s", Against: onePinnedCopy},
			s.linkSpeed, func() (float64, error) { return s.firstLoad(ctx) })
	})
}

// packedFP8 is fromRAM with packing, on block-scaled FP8 weights that it writes itself.
func (s *suite) packedFP8(ctx context.Context) (err error) {
	dir, err := os.MkdirTemp("", "tierstore-bench-")
	if err != nil {
		return err
	}
	defer func(path string, info *tiered.Info) {
		s.Path, s.info, err = path, info, errors.Join(err, os.RemoveAll(dir))
	}(s.Path, s.info)
	s.Path = filepath.Join(dir, "fp8.safetensors")
	if err := synth.WriteFP8(s.Path, min(s.info.Bytes, 8<<30)); err != nil {
		return fmt.Errorf("%w; set TMPDIR to a disk with room", err)
	}
	if s.info, err = tiered.InspectWith(ctx, s.Path, tiered.Options{}); err != nil {
		return err
	}
	return s.withPacks(ctx, func() error {
		return s.withEngine(ctx, s.info.Bytes/4, s.roomy(), func(e *engine) error { return e.streamPacked(ctx, ", FP8") })
	})
}

// streamPacked ends the names of its results with suffix.
func (e *engine) streamPacked(ctx context.Context, suffix string) error {
	if err := e.model.Pack(ctx, nil); err != nil { // waits for the decoder
		return err
	}
	if _, _, err := e.passes(ctx, warmUpPasses, 0); err != nil {
		return err
	}
	var share float64
	err := e.compare(Result{Name: "RAM tier to VRAM, packed" + suffix, Unit: "GB/s", Against: onePinnedCopy}, e.quietLink,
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
	e.add(Result{Name: "packed size on the link" + suffix, Value: share})
	if s := e.store.Stats(); s.DispatchDeviceTime > 0 {
		speed := 2 * float64(s.ElementsLaunched) / gigabyte / (float64(s.DispatchDeviceTime) / float64(time.Second))
		e.add(Result{Name: "decoding alone" + suffix, Unit: "GB/s", Value: speed})
	}
	return nil
}
