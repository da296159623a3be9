package stats

// Health is the state of a device. It never improves while the process lives.
type Health string

// The states, best first.
const (
	Healthy  Health = "healthy"
	Degraded Health = "degraded" // the driver has misbehaved, but calls may still work
	Lost     Health = "lost"     // no work on the device can succeed
)

// HealthReport is what is known of a device, from all its users in the process.
type HealthReport struct {
	Health Health
	Cause  error // the first; nil while healthy

	FailedCalls     uint64 // of any kind
	EnterFailures   uint64 // those that could not enter the device's context
	RestoreFailures uint64 // those that could not restore the caller's
}

// WatchHealth has every snapshot and scrape ask report, with no lock held.
// Until it is called, the device counts as healthy.
func (c *Counters) WatchHealth(report func() HealthReport) { c.health.Store(&report) }

// ask is what precedes each reading.
func (c *Counters) ask() HealthReport {
	if update := c.update.Load(); update != nil {
		(*update)()
	}
	return (*c.health.Load())()
}

func (s *Snapshot) setHealth(r HealthReport) {
	s.Health, s.FailedCalls, s.EnterFailures, s.RestoreFailures = r.Health, r.FailedCalls, r.EnterFailures, r.RestoreFailures
	if r.Cause != nil {
		s.HealthCause = r.Cause.Error()
	}
}
