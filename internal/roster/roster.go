// Package roster keeps a store's models by name, from their opening to their unloading,
// on whichever backends the store has. It also counts the calls that closing must wait for.
package roster

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/nvme"
)

// Roster is one store's.
type Roster struct {
	Backends backend.Set // fixed once the store is open
	Cache    *nvme.Cache

	reading remote.Options
	log     *slog.Logger

	ctx    context.Context
	cancel context.CancelCauseFunc
	calls  sync.WaitGroup // loads and drafts

	mu     sync.Mutex // before any backend's
	closed bool
	models []*Model
}

// New returns a roster with no backend yet, which opens files as reading says.
func New(reading remote.Options) *Roster {
	r := &Roster{Cache: nvme.NewCache(reading.Cache, reading.Counters), reading: reading, log: reading.Logger}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	return r
}

// Context ends when the store begins to close, or has lost its last device.
func (r *Roster) Context() context.Context { return r.ctx }

// Use gives the roster its backends.
func (r *Roster) Use(backends backend.Set) {
	r.Backends = backends
	for _, b := range backends {
		alive := b.Device().Alive()
		stop := context.AfterFunc(alive, func() {
			if !slices.ContainsFunc(backends, func(b backend.Backend) bool { return b.Device().Alive().Err() == nil }) {
				r.cancel(context.Cause(alive))
			}
		})
		context.AfterFunc(r.ctx, func() { stop() })
	}
}

// Enter counts a call on some of the backends, which Shut waits for.
func (r *Roster) Enter(on backend.Set) (done func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.usable(on); err != nil {
		return nil, err
	}
	r.calls.Add(1)
	return r.calls.Done, nil
}

// usable is called with r.mu held.
func (r *Roster) usable(on backend.Set) error {
	if r.closed {
		return errs.ErrStoreClosed
	}
	return on.Err()
}

// Models returns those in use, in the order that they were loaded.
func (r *Roster) Models() []*Model {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.models), func(m *Model) bool { return m.retired })
}

// Shut refuses further calls and waits for those under way. It names the leases that are still out.
func (r *Roster) Shut() error {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	r.cancel(errs.ErrStoreClosed)
	for _, b := range r.Backends {
		b.Shut()
	}
	r.calls.Wait()
	var leases []string
	for _, b := range r.Backends {
		b.Recall(context.Background())
		leases = append(leases, b.Leases()...)
	}
	return errs.Leased("the store", leases)
}

// Close unloads the models and closes the backends, once Shut has returned nil.
func (r *Roster) Close() (err error) {
	r.mu.Lock()
	models := slices.Clone(r.models)
	r.mu.Unlock()
	for _, m := range models {
		err = errors.Join(err, m.Unload(context.Background()))
	}
	for _, b := range r.Backends {
		err = errors.Join(err, b.Close())
	}
	return err
}
