package pipeline

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

func TestAWaitForStagingEndsWithItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		check := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		dev, err := vram.NewSim(vram.SimOptions{})
		check(err)
		counters := stats.New(nil)
		ram, err := ramcache.New(64<<10, dev, counters)
		check(err)
		all, err := ram.Scratch(t.Context(), 64<<10)
		check(err)

		p, cause := New(dev, ram, counters), errors.New("nobody wants it")
		ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, cause)
		defer cancel()
		if _, err := p.Move(ctx, p.NewTurn(true), Memory{1}, Target{Len: 1}); !errors.Is(err, cause) {
			t.Errorf("Move = %v, want %v", err, cause)
		}
		all.Release()
		check(errors.Join(p.Close(), ram.Close(), dev.Close()))
	})
}
