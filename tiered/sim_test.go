package tiered_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

const (
	// unit is the simulator's granule.
	unit = 64 << 10
	// ampleRAM holds every test's model, and makes a staging chunk one unit.
	ampleRAM = 64 * unit
)

func newSim(t *testing.T, opts vram.SimOptions) vram.Device {
	t.Helper()
	dev, err := vram.NewSim(opts)
	noError(t, err)
	t.Cleanup(func() { noError(t, dev.Close()) })
	return dev
}

// slotRig has layers of one unit each, and VRAM for some of them. They are
// defined as experts, so that nothing is fetched ahead without a hint.
func slotRig(t *testing.T, layers int, slots int64, sim vram.SimOptions) *rig {
	t.Helper()
	groups := make([]tiered.Group, layers)
	for i := range groups {
		groups[i] = tiered.Group{Name: layer(i), Expert: true, Parts: []tiered.Part{{Tensor: layer(i) + ".weight"}}}
	}
	return newRig(t, evenLayers(t, layers, unit), tiered.Options{Backend: newSim(t, sim), VRAM: slots * unit, RAM: ampleRAM}, groups...)
}

// settle lets the copies in a synctest bubble end.
func settle() {
	time.Sleep(time.Second)
	synctest.Wait()
}

// request is an Acquire on a goroutine of its own, in a synctest bubble.
type request struct {
	rig    *rig
	cancel context.CancelFunc
	done   chan struct{}
	lease  *tiered.Lease
	err    error
}

// request returns once the Acquire has ended or is blocked.
func (r *rig) request(groups ...string) *request {
	ctx, cancel := context.WithCancel(r.t.Context())
	q := &request{rig: r, cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(q.done)
		q.lease, q.err = r.consumer.Acquire(ctx, r.model, groups...)
	}()
	synctest.Wait()
	return q
}

func (q *request) ended() bool {
	synctest.Wait()
	select {
	case <-q.done:
		return true
	default:
		return false
	}
}

func (q *request) mustWait() {
	q.rig.t.Helper()
	if q.ended() {
		q.rig.t.Fatalf("the acquire did not wait: %v, %v", q.lease, q.err)
	}
}

// outcome returns the error of an Acquire that must have ended.
func (q *request) outcome() error {
	q.rig.t.Helper()
	if !q.ended() {
		q.rig.t.Fatal("the acquire is still waiting")
	}
	return q.err
}

// finish checks and releases the lease of an Acquire that must have succeeded.
func (q *request) finish() {
	t := q.rig.t
	t.Helper()
	noError(t, q.outcome())
	noError(t, q.rig.verify(t.Context(), q.lease))
	noError(t, q.lease.Release())
}
