package ramcache

import (
	"errors"
	"testing"

	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// The sizes would nearly double if they were rounded up to a huge page or a power of two.
func TestResidentMemoryStaysWithinTheBudget(t *testing.T) {
	const budget, slack = 48 << 20, 12 << 20 // the runtime and the driver have memory of their own
	for _, name := range []string{"sim", "cuda:0"} {
		t.Run(name, func(t *testing.T) {
			dev, err := vram.Open(name)
			if errors.Is(err, vram.ErrNoDevice) {
				t.Skip(err)
			}
			must(t, err)
			c, err := New(budget, dev, stats.New(nil))
			must(t, err)
			defer func() { must(t, errors.Join(c.Close(), dev.Close())) }()
			resident := func() int64 {
				p, err := sysinfo.Process()
				must(t, err)
				return p.Anon + p.Shared
			}

			before := resident()
			for key := range Key(40) {
				e := c.Take(key, hugePage+1+pages(1)*int64(key)) // no buffer fits another entry
				_, err := e.Bytes()
				must(t, err)
				if grown := resident() - before; !e.Pinned() || grown > budget+slack {
					t.Errorf("entry %d: pinned %v, and %d bytes are resident under a budget of %d", key, e.Pinned(), grown, budget)
				}
				e.Publish()
				e.Keep()
				e.Release()
			}
			if grown := resident() - before; grown < budget/2 {
				t.Errorf("only %d bytes became resident", grown)
			}
		})
	}
}
