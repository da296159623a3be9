package stats

import "strings"

// Beside returns counters for a further device of c's store. The RAM tier, the disk and
// the origins are counted in c alone, and show in the snapshots of both. c's collector serves both.
func (c *Counters) Beside() *Counters {
	other := New(c.log)
	other.first = c
	c.mu.Lock()
	defer c.mu.Unlock()
	c.others = append(c.others, other)
	return other
}

// Sum adds up a snapshot of each of a store's devices. What they share is counted once.
// The sum is lost only if all of them are, and degraded if any is not healthy.
func Sum(first Snapshot, others ...Snapshot) Snapshot {
	sum, names := first, []string{first.Device}
	for _, s := range others {
		more := s.figures()
		for i, f := range sum.figures() {
			if !f.shared() {
				f.add(more[i].cell)
			}
		}
		if names = append(names, s.Device); s.Health != sum.Health {
			sum.Health = Degraded
		}
		if sum.HealthCause == "" {
			sum.HealthCause = s.HealthCause
		}
	}
	sum.Device = strings.Join(names, ",")
	return sum
}

// shared reports whether all of a store's devices have one such figure between them.
func (f figure) shared() bool {
	switch tier, rest, _ := strings.Cut(f.name, "_"); tier {
	case "ram", "nvme":
		return rest != "hits" && rest != "stall_time_ns" // those are an acquire's
	case "origin":
		return true
	}
	return f.name == "direct_fallbacks" || f.name == "pin_failures"
}
