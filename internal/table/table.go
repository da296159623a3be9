// Package table lends an engine slots in the top tier, over experts in pinned RAM. The device itself
// decides what to evict and fetches what is missing, so a call reads nothing back and can be captured in a graph.
//
// Package prefetch plans the pools, and has the twin of their policy. Package kernel runs them.
package table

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
	"github.com/tierstore/tierstore/vram"
)

// Layer is experts that are alike, in the order of their numbers.
type Layer struct {
	Experts []layout.Group
	Joined  []int // how many consecutive items each stack has

	// Set by New.
	Pool   *kernel.Pool
	Stacks []vram.Ptr

	index  int // among its pool's
	pieces []*host.Piece
}

// Spec says what to lend.
type Spec struct {
	Layers []Layer // in the order of a pass
	Limit  int64   // of the top tier, if not zero
	Slots  int     // the fewest to have, if cells would take their room
	Yields bool
}

// Table is safe for concurrent use, but its calls must be ordered on the device.
type Table struct {
	Spec
	model    *engine.Placement
	port     *host.Port
	shelf    *host.Shelf
	holdings engine.Holdings
	pools    []*kernel.Pool
	image    []byte // in pinned RAM, of the largest pool's state
	tally    tally

	mu          sync.Mutex // guards the rest; a call finds it free
	reservation *engine.Reservation
	kernels     *kernel.Experts
	runner      runner
	asleep      bool
	closed      bool
}

// New returns an empty table, once all its experts have been read into RAM.
func New(ctx context.Context, model *engine.Placement, spec Spec) (*Table, error) {
	ctx, done, err := model.Begin(ctx)
	if err != nil {
		return nil, err
	}
	defer done()
	port, _ := model.Host()
	t := &Table{Spec: spec, model: model, port: port, shelf: port.NewShelf(spec.Yields)}
	t.mu.Lock()
	err = t.build(ctx)
	if t.mu.Unlock(); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *Table) String() string { return "an expert table of " + errs.Quote(t.model.Name()) }

// Model returns whose experts they are.
func (t *Table) Model() *engine.Placement { return t.model }

// usable is called with t.mu held.
func (t *Table) usable() error {
	switch {
	case t.closed && t.Yields:
		return fmt.Errorf("the expert table is %w, or has made way for others", errs.ErrClosed)
	case t.closed:
		return fmt.Errorf("the expert table is %w", errs.ErrClosed)
	}
	return context.Cause(t.port.Alive())
}

// Holdings implements [engine.Tenant].
func (t *Table) Holdings() engine.Holdings { return t.holdings }

// Sleep gives the top tier's memory back, once all work on the device has ended. The addresses and the pinned RAM stay.
func (t *Table) Sleep(ctx context.Context) error {
	return t.change(ctx, func(ctx context.Context) error {
		if t.Yields {
			return fmt.Errorf("%w: an expert table that yields does not sleep; put its model to sleep", errs.ErrArgument)
		}
		if err := t.port.Graphs().Drain(); err != nil {
			return err
		}
		t.Count()
		t.asleep = true
		return t.reservation.Vacate(ctx)
	})
}

// Wake undoes Sleep, with empty slots. If it fails, the table sleeps on.
func (t *Table) Wake(ctx context.Context) error {
	return t.change(ctx, func(ctx context.Context) error {
		if !t.asleep {
			return nil
		}
		err := t.reservation.Take(ctx)
		if err == nil {
			err = t.reset(ctx)
		}
		if err != nil {
			return errors.Join(err, t.reservation.Vacate(context.WithoutCancel(ctx)))
		}
		t.reservation.Filled()
		t.asleep, t.runner.broken = false, nil
		return nil
	})
}

func (t *Table) change(ctx context.Context, change func(context.Context) error) error {
	ctx, done, err := t.model.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.usable(); err != nil {
		return err
	}
	return change(ctx)
}

// Close waits for the work that may use the table, and frees it. It can be tried again after an error.
func (t *Table) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.runner.close(t); err != nil {
		return err
	}
	t.closed = true
	var err error
	if t.reservation != nil {
		t.Count()
		err = t.reservation.Close()
	}
	if t.tally.stop(); t.kernels != nil {
		err = errors.Join(err, t.kernels.Close())
	}
	t.shelf.Close()
	return err
}
