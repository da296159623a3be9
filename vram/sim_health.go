package vram

import (
	"context"
	"errors"
	"fmt"

	"github.com/tierstore/tierstore/internal/health"
	"github.com/tierstore/tierstore/stats"
)

func (s *sim) monitor() *health.Monitor { return s.health }
func (s *sim) Alive() context.Context   { return s.health.Alive() }

func (s *sim) Health() stats.HealthReport {
	if s.health.Lost() == nil {
		_ = s.fault("Health") // the monitor has the outcome
	}
	return s.health.Report()
}

// call runs do under the lock, unless the call is to fail.
func (s *sim) call(name string, do func() error) error {
	if err := s.health.Lost(); err != nil {
		return s.failed(name, err)
	}
	if err := s.fault(name); err != nil {
		return err
	}
	return s.run(name, do)
}

// free is call for a method that frees something, which a lost device still does.
func (s *sim) free(name string, do func() error) error {
	if err := s.fault(name); s.health.Lost() != nil {
		s.touching.Lock() // work that began before the loss may still touch what is freed
		defer s.touching.Unlock()
	} else if err != nil {
		return err
	}
	return s.run(name, do)
}

func (s *sim) fault(name string) error {
	if s.opts.Fault == nil {
		return nil
	}
	return s.failed(name, s.opts.Fault(name))
}

func (s *sim) run(name string, do func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := do(); err != nil {
		s.health.FailedCalls.Inc()
		return fmt.Errorf("sim: %s: %w", name, err)
	}
	return nil
}

// failed tells the monitor of err, if there is one, and returns the call's error.
func (s *sim) failed(name string, err error) error {
	if err == nil {
		return nil
	}
	s.health.FailedCalls.Inc()
	if errors.Is(err, ErrLost) {
		return s.health.Lose(fmt.Errorf("%s: %w", name, err))
	}
	return fmt.Errorf("sim: %s: %w", name, err)
}
