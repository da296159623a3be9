package bench

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/tierstore/tierstore/internal/probe"
)

// coldLoad is firstLoad, raw and packed, with nothing in the page cache. Speeds are of raw bytes.
func (s *suite) coldLoad(ctx context.Context) error {
	const name = "cold file to VRAM"
	return s.withPacks(ctx, func() error {
		disk, err := s.fastestDisk(ctx)
		if errors.Is(err, probe.ErrNoDirectIO) {
			s.add(Result{Name: name, Skipped: "the filesystem refuses direct I/O, so there is no limit to compare with"})
			return nil
		} else if err != nil {
			return err
		}
		limit := func() (float64, error) {
			speed, err := disk.Speed(ctx, s.info.Files, 1<<62)
			return speed / gigabyte, err
		}
		packs := s.packs
		load := func(name, from string) contender {
			return contender{
				Result{Name: name, Unit: "GB/s", Against: "the best plain direct read: " + disk.String()},
				func() (float64, error) {
					s.packs = from
					defer func() { s.packs = packs }()
					if err := s.evictFiles(); err != nil {
						return 0, err
					}
					return s.firstLoad(ctx)
				},
			}
		}
		return s.compareAll(limit, load(name, ""), load(name+", packed", packs))
	})
}

func (s *suite) fastestDisk(ctx context.Context) (best probe.Disk, err error) {
	if err := s.evictFiles(); err != nil {
		return best, err
	}
	var bestSpeed float64
	for _, disk := range probe.Disks() {
		speed, err := disk.Speed(ctx, s.info.Files, 2<<30)
		if err != nil {
			return best, err
		}
		if speed > bestSpeed {
			best, bestSpeed = disk, speed
		}
	}
	return best, nil
}

// evictFiles drops the model from the page cache, and its packed form if that is in use.
func (s *suite) evictFiles() (err error) {
	var packed []string
	if s.packs != "" {
		packed, err = filepath.Glob(filepath.Join(s.packs, "*.entry"))
	}
	for _, path := range append(packed, s.info.Files...) {
		err = errors.Join(err, probe.Evict(path))
	}
	return err
}
