package main

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// lastShare returns a store, and the one handle left of a lease, which is for another stream than its consumer's.
func lastShare(t *testing.T, fault func(call string) error) (storeHandle, leaseHandle handle) {
	dev := must(vram.NewSim(vram.SimOptions{Fault: fault}))
	t.Cleanup(func() { dev.Close() })
	s := newStore(must(tiered.Open(tiered.Options{Backend: dev, VRAM: 8 << 20, RAM: 64 << 20, CacheDir: t.TempDir()})))
	c := &consumer{owned: owned{s}, Consumer: s.Consumer(0)}
	m := must(s.Load(t.Context(), "testdata/tiny.safetensors"))
	first := c.lend(must(c.Acquire(t.Context(), m, "layers.0")))
	second := handles.add(must(must(lookUp[*lease](first)).share(must(dev.NewStream()))))
	if status := goRelease(first); status != 0 {
		t.Fatalf("releasing the first share: status %d", status)
	}
	return handles.add(s), second
}

func TestAFailingDeviceStrandsNoLease(t *testing.T) {
	refused := errors.New("refused")
	for name, c := range map[string]struct {
		calls    []string
		err      error
		released bool // while the calls fail
	}{
		"lost":              {[]string{"NewEvent"}, vram.ErrLost, true},
		"no event":          {[]string{"NewEvent"}, refused, true},
		"no event, no sync": {[]string{"NewEvent", "Sync"}, refused, false},
		"capturing":         {[]string{"Record"}, vram.ErrCapturing, false},
	} {
		t.Run(name, func(t *testing.T) {
			var failing atomic.Bool
			s, l := lastShare(t, func(call string) error {
				if failing.Load() && slices.Contains(c.calls, call) {
					return c.err
				}
				return nil
			})
			failing.Store(true)
			if status := goRelease(l); (status == 0) != c.released {
				t.Errorf("releasing: status %d", status)
			}
			failing.Store(false)
			if !c.released {
				if status := goRelease(l); status != 0 {
					t.Errorf("releasing again: status %d", status)
				}
			}
			if status := goClose(s); status != 0 {
				t.Errorf("closing: status %d", status)
			}
		})
	}
}
