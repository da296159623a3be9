package health

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/tierstore/tierstore/stats"
)

// ErrLost is matched by every error of a device that is lost.
var ErrLost = errors.New("device lost")

// Monitor is one device's health. It is safe for concurrent use.
type Monitor struct {
	FailedCalls, EnterFailures, RestoreFailures stats.Counter

	name  string
	alive context.Context
	end   context.CancelCauseFunc

	mu       sync.Mutex
	degraded error // the first cause
}

// NewMonitor returns the monitor of a healthy device that nobody else can reach.
func NewMonitor(name string) *Monitor {
	m := &Monitor{name: name}
	m.alive, m.end = context.WithCancelCause(context.Background())
	return m
}

// Degrade notes that the device has misbehaved. Only the first cause is kept.
func (m *Monitor) Degrade(cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.degraded == nil {
		m.degraded = cause
	}
}

// Lose gives the device up, unless it is lost already, and returns [Monitor.Lost].
func (m *Monitor) Lose(cause error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.degraded != nil {
		cause = fmt.Errorf("%w, and later %w", m.degraded, cause)
	}
	m.end(fmt.Errorf("%s: %w: %w; restart the process to use it again", m.name, ErrLost, cause))
	return context.Cause(m.alive)
}

// Lost returns nil, without taking a lock, until the device is lost. From then
// on it returns one error, which wraps [ErrLost] and the first cause.
func (m *Monitor) Lost() error {
	if m.alive.Err() == nil {
		return nil
	}
	return context.Cause(m.alive)
}

// Alive returns a context that ends with the device, and has Lost for its cause.
func (m *Monitor) Alive() context.Context { return m.alive }

// Report returns what is known now.
func (m *Monitor) Report() stats.HealthReport {
	r := stats.HealthReport{
		Health:      stats.Healthy,
		FailedCalls: m.FailedCalls.Load(), EnterFailures: m.EnterFailures.Load(), RestoreFailures: m.RestoreFailures.Load(),
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.Lost(); err != nil {
		r.Health, r.Cause = stats.Lost, err
	} else if m.degraded != nil {
		r.Health, r.Cause = stats.Degraded, fmt.Errorf("%s: %w", m.name, m.degraded)
	}
	return r
}
