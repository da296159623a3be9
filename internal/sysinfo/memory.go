package sysinfo

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Mem is the memory open to this process, under the machine's size and every
// cgroup limit above it.
type Mem struct {
	Total     int64  // the lowest limit
	Available int64  // the least room under any limit, reclaimable cache counted free
	Limit     string // the file that gives the limit with that least room
}

// Memory returns the memory open to this process now.
func Memory() (Mem, error) { return memory(os.DirFS("/")) }

func memory(root fs.FS) (Mem, error) {
	m, err := machineMemory(root)
	if err != nil {
		return Mem{}, fmt.Errorf("cannot tell how much memory there is: %w; mount /proc, or set the RAM budget in bytes", err)
	}
	for _, group := range cgroups(root) {
		for _, limit := range group.limits(root) {
			m.Total = min(m.Total, limit.Total)
			if limit.Available < m.Available {
				m.Available, m.Limit = limit.Available, limit.Limit
			}
		}
	}
	return m, nil
}

func machineMemory(root fs.FS) (Mem, error) {
	info, err := readFigures(root, "proc/meminfo")
	if err != nil {
		return Mem{}, err
	}
	total := info["MemTotal"]
	if total == 0 {
		return Mem{}, errors.New("/proc/meminfo gives no MemTotal")
	}
	available, ok := info["MemAvailable"]
	if !ok { // old kernels and some sandboxes
		available = info["MemFree"] + info["Active(file)"] + info["Inactive(file)"] + info["SReclaimable"]
	}
	return Mem{Total: total, Available: clamp(available, total), Limit: "/proc/meminfo"}, nil
}

// clamp brings n within 0 and most.
func clamp(n, most int64) int64 { return min(max(n, 0), most) }
