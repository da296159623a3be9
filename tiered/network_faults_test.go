package tiered_test

import (
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/tiered"
)

// A request that fails once is made again unseen. An outage is an error, after which a retry works.
func TestEachRequestFailsInTurn(t *testing.T) {
	t.Setenv(origin.TimeoutVariable, "200ms") // which also shortens the backoff
	f, proxies := onHub(t)
	for _, c := range []struct {
		job    diskJob
		fault  origintest.Fault
		outage bool
	}{
		{pullJob, origintest.Reset, false},
		{pullJob, origintest.Short, false},
		{streamJob, origintest.Short, false},
		{streamJob, origintest.ServerError, false},
		{pullJob, origintest.ServerError, true},
		{streamJob, origintest.ServerError, true},
	} {
		for nth, failed := int64(1), true; failed; nth++ {
			failed = false
			t.Run(fmt.Sprintf("%s,%s,outage=%t,%d", c.job.name, c.fault, c.outage, nth), func(t *testing.T) {
				var requests atomic.Int64
				var mended atomic.Bool
				for _, p := range proxies {
					p.Set(origintest.Weather{Fault: func(*http.Request) origintest.Fault {
						if n := requests.Add(1); n == nth || c.outage && n > nth && !mended.Load() {
							return c.fault
						}
						return origintest.None
					}})
				}
				cache := t.TempDir()
				r, steps := c.job.begin(t, f, cache)
				for _, step := range steps {
					err := step()
					if err != nil && c.outage && !mended.Swap(true) {
						wantError(t, err, tiered.ErrOrigin, f.path, string(c.fault), "try again")
						err = step()
					}
					noError(t, err)
				}
				noError(t, r.store.Close())
				wantNoDrafts(t, cache)
				failed = requests.Load() >= nth
				if !failed && nth == 1 || failed && c.outage && !mended.Load() {
					t.Errorf("the fault had no effect on %d requests", requests.Load())
				}
			})
		}
	}
}
