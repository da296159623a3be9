package health

import "sync"

// Process is the registry of the real driver's devices.
var Process Registry

// Registry holds a monitor for each device. The zero value is ready to use.
type Registry struct {
	mu       sync.Mutex
	monitors map[[16]byte]*Monitor
}

// Monitor returns the monitor of the device with this UUID. The first caller names it.
func (r *Registry) Monitor(uuid [16]byte, name string) *Monitor {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.monitors == nil {
		r.monitors = map[[16]byte]*Monitor{}
	}
	if r.monitors[uuid] == nil {
		r.monitors[uuid] = NewMonitor(name)
	}
	return r.monitors[uuid]
}
