// Package schedule runs a fixed order of groups with no decision left to take. Each group
// has one address, and a pass is only copies, decodes and events, so it can be captured in a graph.
//
// Package prefetch plans it. Its memory is a reservation of one engine, and a shelf of the host.
package schedule

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/internal/layout"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Group is a group as a schedule has it: by itself, with its items offset from Base.
type Group struct {
	layout.Group
	Fixed  bool // it stays raw in the top tier
	Sparse bool // it may be read in RAM
	Rows   int  // as [prefetch.Step.Rows]

	// Set by New.
	Base      vram.Ptr
	Residence prefetch.Residence

	extents layout.Extents
	piece   *host.Piece // in the form that it is kept in, or moved in
	packed  vram.Ptr    // where it is kept so
}

// Spec says what to schedule.
type Spec struct {
	Groups []Group
	Order  []int // of the steps, among Groups; a group that is in none or in several is fixed
	Limit  int64 // of the top tier, if not zero
	Yields bool
}

// Schedule is safe for concurrent use, but its steps are one caller's.
type Schedule struct {
	Spec
	model    *engine.Placement
	port     *host.Port
	shelf    *host.Shelf
	holdings engine.Holdings
	steps    []step
	moves    []move
	tally    tally

	mu          sync.Mutex // guards the rest; a step finds it free
	reservation *engine.Reservation
	log         *kernel.TurnLog // nil if it yields, since it is then never captured
	runner      runner
	asleep      bool
	closed      bool
}

// New plans a schedule, and returns once all its bytes have been read and are in their places.
func New(ctx context.Context, model *engine.Placement, spec Spec) (*Schedule, error) {
	ctx, done, err := model.Begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	port, _ := model.Host()
	s := &Schedule{Spec: spec, model: model, port: port, shelf: port.NewShelf(spec.Yields)}
	s.mu.Lock()
	err = s.build(ctx)
	if s.mu.Unlock(); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// usable is called with s.mu held.
func (s *Schedule) usable() error {
	switch {
	case s.closed && s.Yields:
		return fmt.Errorf("the schedule is %w, or has made way for others", errs.ErrClosed)
	case s.closed:
		return fmt.Errorf("the schedule is %w", errs.ErrClosed)
	}
	return context.Cause(s.port.Alive())
}

// Holdings implements [engine.Tenant].
func (s *Schedule) Holdings() engine.Holdings { return s.holdings }

// Sleep gives the top tier's memory back, once all work on the device has ended. The addresses
// stay, and so does the pinned RAM, since a graph's copies are tied to that very memory.
func (s *Schedule) Sleep(ctx context.Context, to stats.Tier) error {
	ctx, done, err := s.model.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch err := s.usable(); {
	case err != nil:
		return err
	case s.Yields:
		return fmt.Errorf("%w: a schedule that yields does not sleep; put its model to sleep", errs.ErrArgument)
	case s.runner.open:
		return fmt.Errorf("the schedule is %w by a pass that has not been joined; call Join first", errs.ErrLeased)
	}
	if err := s.port.Graphs().Drain(); err != nil {
		return err
	}
	s.Count()
	s.asleep, s.runner.next = true, 0
	if err := s.reservation.Vacate(ctx); err != nil {
		return err
	}
	if to == stats.NVMe {
		s.shelf.Uncache()
		return nil
	}
	_, kept := s.kept()
	return s.shelf.Park(ctx, kept)
}

// Wake undoes Sleep. If it fails, the schedule sleeps on.
func (s *Schedule) Wake(ctx context.Context) error {
	ctx, done, err := s.model.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil || !s.asleep {
		return err
	}
	if err = s.reservation.Take(ctx); err == nil {
		err = s.fillTop(ctx)
	}
	if err != nil {
		return errors.Join(err, s.reservation.Vacate(context.WithoutCancel(ctx)))
	}
	s.reservation.Filled()
	s.asleep = false
	return nil
}

// Close waits for the work that may use the schedule, and frees it. It can be tried again after an error.
func (s *Schedule) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.runner.close(s); err != nil {
		return err
	}
	s.closed = true
	var err error
	if s.reservation != nil {
		s.Count()
		err = s.reservation.Close()
	}
	if s.log != nil {
		s.tally.stop()
		err = errors.Join(err, s.log.Close())
	}
	s.shelf.Close()
	return err
}
