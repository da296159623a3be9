package schedule

import (
	"sync"

	"github.com/tierstore/tierstore/internal/kernel"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/stats"
)

// tally is what has been counted of the replays so far. Nothing is locked under it.
type tally struct {
	mu     sync.Mutex
	log    *kernel.TurnLog // nil if there is none, or its memory has gone
	steps  []int64
	graphs int64
	faults uint64
}

func (t *tally) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.log = nil
}

// Count implements [engine.Tenant].
func (s *Schedule) Count() {
	t, c := &s.tally, s.port.Counters
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.log == nil || s.steps == nil {
		return
	}
	steps, graphs, ok := t.log.Replays()
	if !ok {
		return
	}
	for i, n := range steps {
		if t.steps != nil {
			n -= t.steps[i]
		}
		c.GraphChunks.Add(s.count(i, n))
	}
	faults := t.log.Faults()
	c.GraphLaunches.Add(graphs - t.graphs)
	c.GraphsOutOfTurn.Add(int64(faults - t.faults))
	t.steps, t.graphs, t.faults = steps, graphs, faults
}

// count counts a step that was taken n times, and returns the copies that this has issued.
func (s *Schedule) count(i int, n int64) (copies int64) {
	st, c := &s.steps[i], s.port.Counters
	model, tier := s.model.Counters()
	if st.Residence > prefetch.KeptPacked {
		tier = stats.RAM
	}
	model.Hit(tier, n)
	if st.end > st.first {
		c.LayersLoaded.Add(n)
	}
	if i == len(s.steps)-1 {
		c.SchedulePasses.Add(n)
	}
	first := 0
	if i > 0 {
		first = s.steps[i-1].issued
	}
	for _, m := range s.moves[first:st.issued] {
		c.BytesUploaded.Add(n * int64(len(m.from)))
		c.ScheduleUploads.Add(n * int64(len(m.from)))
	}
	copies = n * int64(st.issued-first)
	c.UploadOps.Add(copies)
	c.UploadsUnmeasured.Add(copies)
	return copies
}
