package nvme

import (
	"sync"
	"time"
)

const (
	// copyingCores outrun PCIe 5 as long as each copies bytesPerNanosecond.
	copyingCores, bytesPerNanosecond = 16, 4
	// maxSlowBytes is twice a staging ring, whose first lap is always slow.
	maxSlowBytes = 256 << 20
	// restBytes go past the caches before these get another try.
	restBytes = 8 << 30
)

// cacheJudge decides whether copies should land in the CPU's caches. A device
// reads them a tenth faster from there. But where the last level cannot keep
// them, the cores fall behind the link, and bypassing it is a quarter faster.
// Its size does not tell, since other tenants share it; the copies' speed does.
type cacheJudge struct {
	mu   sync.Mutex
	slow int // bytes copied too slowly, less those since copied in time
	rest int // bytes still to go past the caches
}

func (j *cacheJudge) worthUsing(n int) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.rest <= 0 {
		return true
	}
	j.rest -= n
	return false
}

// observe counts bytes and not time, so that one descheduled thread decides nothing.
func (j *cacheJudge) observe(n int, took time.Duration) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if took <= time.Duration(n/bytesPerNanosecond) {
		j.slow = max(j.slow-n, 0)
	} else if j.slow += n; j.slow > maxSlowBytes {
		j.slow, j.rest = 0, restBytes
	}
}
