package stats

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
)

// Ledger keeps a count of bytes within a hard budget. The zero value has a
// budget of zero.
type Ledger struct {
	name string // of the tier, for errors

	// Writers take the lock, so that no charge checked against an old budget
	// lands after SetBudget has returned. Readers of one figure need none.
	mu           sync.Mutex
	budget, used atomic.Int64
	peak         atomic.Int64 // the highest used since the last Reset
}

// Charge takes n bytes from the budget. If they do not fit it takes none, and
// its error names the budget that would hold them.
func (l *Ledger) Charge(n int64) error {
	if n < 0 {
		return fmt.Errorf("%s: cannot charge %d bytes: give bytes back with Credit", l.label(), n)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	budget, used := l.budget.Load(), l.used.Load()
	if n > budget-used {
		return fmt.Errorf("%s over budget: %d bytes wanted, with %d of %d in use: release some, or raise the budget to %d bytes",
			l.label(), n, used, budget, uint64(used)+uint64(n))
	}
	l.peak.Store(max(l.peak.Load(), used+n))
	l.used.Store(used + n)
	return nil
}

// Credit gives n charged bytes back. Giving back more than is in use is an
// error, and changes nothing.
func (l *Ledger) Credit(n int64) error {
	if n < 0 {
		return fmt.Errorf("%s: cannot credit %d bytes: take bytes with Charge", l.label(), n)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	used := l.used.Load()
	if n > used {
		return fmt.Errorf("%s: cannot credit %d bytes with %d in use: credit each charge once, at the size charged",
			l.label(), n, used)
	}
	l.used.Store(used - n)
	return nil
}

// SetBudget replaces the budget; a negative one counts as zero. It may be put
// under Used, and then charges fail until enough has been credited.
func (l *Ledger) SetBudget(n int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.budget.Store(max(n, 0))
}

// Budget returns the most bytes that a charge may bring Used to.
func (l *Ledger) Budget() int64 { return l.budget.Load() }

// Used returns the bytes charged and not yet credited.
func (l *Ledger) Used() int64 { return l.used.Load() }

// Free returns Budget less Used: negative while a lowered budget drains.
func (l *Ledger) Free() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.budget.Load() - l.used.Load()
}

func (l *Ledger) resetPeak() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.peak.Store(l.used.Load())
}

func (l *Ledger) label() string { return cmp.Or(l.name, "memory") }

// Memory is the account of one tier of memory, in bytes.
type Memory struct {
	Ledger

	Leased   Gauge // held by leases
	Pinned   Gauge // exempt from eviction
	Reserved Gauge // the part of Used that holds no weights: pools and staging

	Evictions    Counter
	BytesEvicted Counter
}
