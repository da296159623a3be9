package bench

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/tierstore/tierstore/internal/probe"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
)

// firstLoad returns the GB/s at which a new store brings the whole model to the device, its start-up counted.
func (s *suite) firstLoad(ctx context.Context) (speed float64, err error) {
	began := time.Now()
	err = s.withEngine(ctx, s.roomy(), s.roomy(), func(e *engine) error {
		_, err := e.pass(ctx, 0)
		speed = float64(s.info.Bytes) / gigabyte / time.Since(began).Seconds()
		return err
	})
	return speed, err
}

// cacheFiles reads the model into the page cache.
func (s *suite) cacheFiles() error {
	for _, path := range s.info.Files {
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{f}, make([]byte, 4*mebibyte))
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (s *suite) warmLoad(ctx context.Context) error {
	if err := s.cacheFiles(); err != nil {
		return err
	}
	return s.compare(Result{Name: "page cache to VRAM, first load", Unit: "GB/s", Against: onePinnedCopy},
		s.linkSpeed, func() (float64, error) { return s.firstLoad(ctx) })
}

func (s *suite) evictFiles() (err error) {
	for _, path := range s.info.Files {
		err = errors.Join(err, nvme.Evict(path))
	}
	return err
}

func (s *suite) coldLoad(ctx context.Context) error {
	const name = "cold file to VRAM"
	if err := s.evictFiles(); err != nil {
		return err
	}
	var best probe.Disk
	var bestSpeed float64
	for _, disk := range probe.Disks() {
		speed, err := disk.Speed(ctx, s.info.Files, 2<<30)
		if errors.Is(err, probe.ErrNoDirectIO) {
			s.add(Result{Name: name, Skipped: "the filesystem refuses direct I/O, so there is no limit to compare with"})
			return nil
		} else if err != nil {
			return err
		}
		if speed > bestSpeed {
			best, bestSpeed = disk, speed
		}
	}
	return s.compare(Result{Name: name, Unit: "GB/s", Against: "the best plain direct read: " + best.String()},
		func() (float64, error) {
			speed, err := best.Speed(ctx, s.info.Files, 1<<62)
			return speed / gigabyte, err
		},
		func() (float64, error) {
			if err := s.evictFiles(); err != nil {
				return 0, err
			}
			return s.firstLoad(ctx)
		})
}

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
