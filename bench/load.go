package bench

import (
	"context"
	"errors"
	"io"
	"os"
	"time"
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
