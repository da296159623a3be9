package doctor

import (
	"context"
	"fmt"
	"os"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/vram"
)

// Status is how a check came out.
type Status string

// The outcomes of a check.
const (
	OK      Status = "ok"
	Warn    Status = "warn"    // a store works, but worse than it could
	Skipped Status = "skipped" // it could not be checked
)

// Check is one finding. Each warning has a remedy.
type Check struct {
	Name   string  `json:"name"`
	Status Status  `json:"status"`
	Detail string  `json:"detail"`
	Remedy string  `json:"remedy,omitempty"`
	Speed  float64 `json:"bytes_per_sec,omitempty"`
	Device string  `json:"device,omitempty"` // of several, the one that it is about
}

// Examine checks the machine, the link to each device, and the disk under folder. There
// are no devices if they could not be opened. It fails only if folder is none, or ctx ends.
func Examine(ctx context.Context, devices []vram.Device, folder string) ([]Check, error) {
	if info, err := os.Stat(folder); err != nil {
		return nil, fmt.Errorf("%w; give the folder that holds your models", err)
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is no folder; give the folder that holds your models", folder)
	}
	root := os.DirFS("/")
	checks := checkDriver(cuda.Library)
	if len(devices) == 0 {
		checks = append(checks, checkLink(nil)...)
	}
	for i, label := range settings.Labels(devices) {
		for _, c := range checkLink(devices[i]) {
			if len(devices) > 1 {
				c.Device = label
			}
			checks = append(checks, c)
		}
	}
	checks = append(checks, checkHugePages(root), checkMemory(sysinfo.Memory()), checkMappings(root))
	checks = append(checks, checkDisk(ctx, folder, freeSpace(folder))...)
	return checks, context.Cause(ctx)
}

func passed(name, format string, args ...any) Check {
	return Check{Name: name, Status: OK, Detail: fmt.Sprintf(format, args...)}
}

func skipped(name, why string) Check { return Check{Name: name, Status: Skipped, Detail: why} }

func warning(name, detail, remedy string) Check {
	return Check{Name: name, Status: Warn, Detail: detail, Remedy: remedy}
}

// warn turns c into a warning.
func (c Check) warn(remedy string) Check {
	c.Status, c.Remedy = Warn, remedy
	return c
}

func measured(name string, speed float64, how string) Check {
	return Check{Name: name, Status: OK, Detail: fmt.Sprintf("%.3g GB/s %s", speed/1e9, how), Speed: speed}
}
