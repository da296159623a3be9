package nvme

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tierstore/tierstore/stats"

	diskprobe "github.com/tierstore/tierstore/internal/probe"
)

// BenchmarkFirstLoad opens a file and reads it as the store does: in unaligned
// chunks, from many goroutines.
func BenchmarkFirstLoad(b *testing.B) {
	const chunk, chunks, readers, header = 2 * mib, 128, 16, 1000
	path, _ := writeRandom(b, header+chunk*chunks)
	ring := make([]byte, readers*chunk)
	for _, c := range []struct {
		name string
		mode Mode
		cold bool
	}{
		{"cached/Auto", Auto, false},
		{"cached/NoMap", NoMap, false},
		{"cold/Auto", Auto, true},
		{"cold/Buffered", Buffered, true},
	} {
		b.Run(c.name, func(b *testing.B) {
			b.SetBytes(chunk * chunks)
			for b.Loop() {
				if c.cold {
					b.StopTimer()
					must(b, diskprobe.Evict(path))
					b.StartTimer()
				}
				f, err := Open(path, c.mode, stats.New(nil))
				must(b, err)
				var (
					next atomic.Int64
					wg   sync.WaitGroup
				)
				for r := range readers {
					wg.Go(func() {
						for i := next.Add(1) - 1; i < chunks; i = next.Add(1) - 1 {
							if err := f.Read(Span{Dst: ring[r*chunk:][:chunk], Off: header + i*chunk}); err != nil {
								b.Error(err)
							}
						}
					})
				}
				wg.Wait()
				must(b, f.Close())
			}
		})
	}
}
