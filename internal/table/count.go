package table

import (
	"sync"

	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/stats"
)

// tally is what has been counted of the pools' reports. Nothing is locked under it.
type tally struct {
	mu                              sync.Mutex
	pools                           []*kernel.Pool // nil while their reports are not to be read
	hits, misses, bytes, outOfRange int64
}

func (t *tally) start(pools []*kernel.Pool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pools, t.hits, t.misses, t.bytes, t.outOfRange = pools, 0, 0, 0, 0
}

func (t *tally) stop() { t.start(nil) }

// Count implements [engine.Tenant]. What is fetched ahead is a miss before it is chosen, so the hits may wait to catch up.
func (t *Table) Count() {
	seen, c := &t.tally, t.port.Counters
	seen.mu.Lock()
	defer seen.mu.Unlock()
	var chosen, misses, bytes, outOfRange int64
	for _, p := range seen.pools {
		chosen, misses = chosen+int64(p.Report.Chosen.Load()), misses+int64(p.Report.Fetched.Load())
		bytes, outOfRange = bytes+int64(p.Report.FetchedBytes.Load()), outOfRange+int64(p.Report.OutOfRange.Load())
	}
	gain := func(counted *int64, now int64) (more int64) {
		more = max(now-*counted, 0)
		*counted += more
		return more
	}
	hits, misses, bytes := gain(&seen.hits, chosen-misses), gain(&seen.misses, misses), gain(&seen.bytes, bytes)
	model, _ := t.model.Counters()
	model.Hit(stats.VRAM, hits)
	model.Hit(stats.RAM, misses)
	c.ExpertHits.Add(hits)
	c.ExpertMisses.Add(misses)
	c.LayersLoaded.Add(misses)
	c.UploadOps.Add(misses)
	c.UploadsUnmeasured.Add(misses)
	c.BytesUploaded.Add(bytes)
	c.ScheduleUploads.Add(bytes)
	c.ChoicesOutOfRange.Add(gain(&seen.outOfRange, outOfRange))
}
