package pipeline

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

func TestAnUnpinnedEntryNeverWaitsForItsOwnRoom(t *testing.T) {
	const size = 128 << 10
	for name, c := range map[string]struct {
		budget         int64
		paused, staged bool
	}{
		"room for staging":          {budget: 8 * size, staged: true},
		"it alone fills the budget": {budget: size},
		"the budget has shrunk":     {budget: size / 2},
		"the budget is changing":    {budget: 8 * size, paused: true},
	} {
		t.Run(name, func(t *testing.T) {
			must := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute) // only a deadlock takes that long
			defer cancel()
			counters := stats.New(nil)
			dev, err := vram.NewSim(vram.SimOptions{})
			must(err)
			ram, err := ramcache.New(size, nil, counters)
			must(err)
			dst, err := vram.Alloc(dev, size)
			must(err)
			p, entry, want := New(dev, ram, counters), ram.Take(1, size), bytes.Repeat([]byte("abcd"), size/4)
			must(p.Fill(ctx, p.NewTurn(true), Memory(want), entry))
			ram.SetBudget(c.budget)

			lane := p.NewLane(nil)
			upload := func() {
				end, err := lane.Enqueue(p.NewTurn(true), Memory(want)).Run(ctx, entry,
					func(context.Context) (vram.Ptr, vram.Fences, error) { return dst.Ptr, nil, nil })
				must(err)
				must(end.Wait(ctx))
			}
			if c.paused {
				p.Paused(upload)
			} else {
				upload()
			}
			if !bytes.Equal(dst.Ptr.Host(size), want) {
				t.Error("wrong bytes")
			}
			if staged := counters.Snapshot().TransientBytesRequested > 0; staged != c.staged {
				t.Errorf("staged = %t", staged)
			}
			entry.Release()
			must(errors.Join(lane.Close(), p.Close(), ram.Close(), dst.Free(), dev.Close()))
		})
	}
}
