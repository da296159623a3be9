package stats

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

// Counters holds the live figures of a store and its first device. Make one with [New].
type Counters struct {
	VRAM, RAM Memory

	LayersLoaded Counter // groups brought to the top tier, on demand or ahead

	BytesUploaded, BytesDownloaded Counter
	UploadOps, DownloadOps         Counter
	UploadTime                     Busy
	UploadsUnmeasured              Counter // uploads missing from UploadTime

	NVMeLoads                                           Counter
	NVMeMappedBytes, NVMeDirectBytes, NVMeBufferedBytes Counter
	NVMeTime                                            Busy
	DirectFallbacks                                     Counter // files that refused direct I/O

	OriginBytes, OriginRequests Counter // from the hub or an object store
	OriginRetries               Counter // requests that repeat a failed one
	OriginErrors                Counter // failures that were not tried again
	OriginTime                  Busy

	PrefetchRequests    Counter // in groups, as are hits and late ones
	PrefetchHits        Counter // complete when the consumer's stream reached the acquire
	PrefetchLate        Counter // still moving at that point
	PrefetchWastedBytes Counter // evicted unused

	PoolHits, PoolMisses    Counter // device allocations served by the pool, and by the driver
	ResidentBytesRequested  Counter // for weights
	TransientBytesRequested Counter // for scratch
	SyncPoints              Counter // times the host waited for the device

	PinFailures        Counter // times host memory could not be pinned
	FallbackDispatches Counter // work that took a slower path, such as a copy from unpinned memory
	StallsUnmeasured   Counter // waits missing from the stall times

	ScheduledBytes  Gauge   // of the top tier, held by schedules and expert tables
	ScheduleUploads Counter // the part of BytesUploaded that they moved, which is not timed
	SchedulePasses  Counter
	GraphLaunches   Counter // replays of graphs that hold a schedule's steps
	GraphChunks     Counter // the copies in those
	GraphsOutOfTurn Counter // that began at another step than the next

	// Of expert tables.
	ExpertHits, ExpertMisses, ChoicesOutOfRange Counter

	KernelCache KernelCache

	launches   launches
	dispatches dispatches
	hits       [numTiers]Counter
	stalls     [numTiers]stalls
	overflows  Counter

	log     *slog.Logger
	device  atomic.Pointer[string]
	health  atomic.Pointer[func() HealthReport]
	update  atomic.Pointer[func()]
	created time.Time
	first   *Counters // of the store, if these are a further device's

	mu     sync.Mutex
	base   Snapshot // the lifetime figures at the last Reset
	models map[string]*Model
	others []*Counters
}

// New returns counters at zero, for the device "none". The first saturation of
// each counter is reported to log, which may be nil.
func New(log *slog.Logger) *Counters {
	c := &Counters{log: orDiscard(log), created: time.Now(), models: map[string]*Model{}}
	c.SetDevice("none")
	c.WatchHealth(func() HealthReport { return HealthReport{Health: Healthy} })
	c.VRAM.name, c.RAM.name, c.KernelCache.Bytes.name = VRAM.String(), RAM.String(), "kernel cache"
	c.UploadTime.unmeasured = &c.UploadsUnmeasured
	for _, f := range table(c, new(Snapshot)) {
		if counter := f.counter(); counter != nil && counter != &c.overflows {
			counter.saturated = c.reporter(f.name)
		}
	}
	return c
}

// reporter returns what the named counter calls when an addition does not fit.
func (c *Counters) reporter(name string) func() {
	var logged atomic.Bool
	return func() {
		c.overflows.Inc()
		if logged.CompareAndSwap(false, true) {
			c.log.Warn("counter saturated, and will rise no further", "counter", name, "device", *c.device.Load())
		}
	}
}

// SetDevice names the store's device, such as "cuda:0", "sim" or "none". Every
// snapshot, log record and metric carries the name, so that simulated figures
// are never taken for real ones.
func (c *Counters) SetDevice(name string) {
	name = printable(name)
	c.device.Store(&name)
}

// BeforeReading has every snapshot and scrape call update first, with no lock held, for counts that are kept elsewhere.
func (c *Counters) BeforeReading(update func()) { c.update.Store(&update) }

// Snapshot returns the figures since the last Reset, or else since New.
func (c *Counters) Snapshot() Snapshot {
	health := c.ask()
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lifetime(health).Sub(c.base)
}

// Reset starts a new window for snapshots: their counts and times start again
// from zero, and peaks from what is in use. Prometheus counters go on rising.
func (c *Counters) Reset() {
	health := c.ask()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.VRAM.resetPeak()
	c.RAM.resetPeak()
	c.dispatches.deviceMax.n.Store(0)
	c.base = c.lifetime(health)
}

// lifetime returns the figures since New.
func (c *Counters) lifetime(health HealthReport) Snapshot {
	s := Snapshot{Device: *c.device.Load(), Elapsed: time.Since(c.created)}
	for _, f := range table(c, &s) {
		f.read()
	}
	if c.first != nil {
		for _, f := range table(c.first, &s) {
			if f.shared() {
				f.read()
			}
		}
	}
	s.setHealth(health)
	s.NVMeBytes = total(s.NVMeMappedBytes, s.NVMeDirectBytes, s.NVMeBufferedBytes)
	return s
}
