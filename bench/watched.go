package bench

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/monitor"
	"github.com/tierstore/tierstore/tiered"
)

// watched compares passes under ten scrapes a second and the calls of `tierctl top` with passes left alone.
func (s *suite) watched(ctx context.Context) (err error) {
	dir, err := os.MkdirTemp("", "tierstore-bench-")
	if err != nil {
		return err
	}
	defer func() { err, s.socket = errors.Join(err, os.RemoveAll(dir)), "" }()
	s.socket = filepath.Join(dir, "socket")
	return s.withEngine(ctx, s.info.Bytes/2, s.roomy(), func(e *engine) (err error) {
		endpoints, err := monitor.Listen("127.0.0.1:0", e.store, slog.New(slog.DiscardHandler))
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, endpoints.Close()) }()
		if _, _, err := e.passes(ctx, warmUpPasses, 0); err != nil {
			return err
		}
		seconds, _, err := e.steady(ctx, 0)
		if err != nil {
			return err
		}
		// With compute as long as the copies, a delay in either shows.
		compute := time.Duration(seconds / float64(len(e.info.Groups)) * float64(time.Second))
		speed := func() (float64, error) {
			seconds, _, err := e.passes(ctx, 3*timedPasses, compute)
			return 1 / seconds, err
		}
		return s.compare(Result{Name: "scraped and watched", Unit: "passes/s", Against: "left alone"}, speed,
			func() (float64, error) { return e.whileWatched(ctx, "http://"+endpoints.Addr()+"/metrics", speed) })
	})
}

func (e *engine) whileWatched(ctx context.Context, url string, measure func() (float64, error)) (float64, error) {
	top, err := control.Dialer{Versions: wire.Versions}.Dial(ctx, e.socket)
	if err != nil {
		return 0, err
	}
	defer top.Close()
	scraper := &http.Client{Transport: &http.Transport{}}
	defer scraper.CloseIdleConnections()

	var watchers errgroup.Group
	done := make(chan struct{})
	every := func(interval time.Duration, look func() error) {
		watchers.Go(func() error {
			for ticks := time.Tick(interval); ; {
				if err := look(); err != nil {
					return err
				}
				select {
				case <-ticks:
				case <-done:
					return nil
				}
			}
		})
	}
	every(time.Second, func() error { return top.Call(ctx, wire.Status, nil, new(tiered.Status)) })
	every(100*time.Millisecond, func() error {
		reply, err := scraper.Get(url)
		if err != nil {
			return err
		}
		_, err = io.Copy(io.Discard, reply.Body)
		return errors.Join(err, reply.Body.Close())
	})
	value, err := measure()
	close(done)
	return value, errors.Join(err, watchers.Wait())
}
