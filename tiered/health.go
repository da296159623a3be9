package tiered

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/stats"
)

// Health probes the device and returns its state, with the first cause unless
// it is healthy. All stores on one GPU share the state, and it never improves.
// The probe waits for no queued work.
//
// On a lost device the cause is an [ErrDeviceLost]. Calls that wait wake with
// it, and new ones fail with it. Release, Unload and Close still work.
func (s *Store) Health() (stats.Health, error) {
	r := s.dev.Health()
	return r.Health, r.Cause
}

// watchHealth makes the store's context, which also ends with the device and so stops the loads.
func (s *Store) watchHealth() {
	s.alive = s.dev.Alive()
	s.counters.WatchHealth(s.dev.Health)
	s.ctx, s.cancel = context.WithCancelCause(s.alive)
	context.AfterFunc(s.ctx, func() {
		if cause := context.Cause(s.ctx); errors.Is(cause, ErrDeviceLost) {
			s.mu.Lock()
			s.serve()
			s.mu.Unlock()
			s.opts.Logger.Error("the store can serve no more", "error", cause)
		}
	})
}

// lost returns the cause if the device is lost. Until then it takes no lock.
func (s *Store) lost() error {
	if s.alive.Err() == nil {
		return nil
	}
	return context.Cause(s.alive)
}

// unlessLost drops an error of cleaning up that only repeats that the device is lost.
func unlessLost(err error) error {
	if errors.Is(err, ErrDeviceLost) {
		return nil
	}
	return err
}
