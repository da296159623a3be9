package doctor

import (
	"context"
	"fmt"
	"os"

	"github.com/tierstore/tierstore/internal/cuda"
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
}

// Examine checks the machine, the link to dev, and the disk under folder. dev
// is nil if no device could be opened. It fails only if folder is none, or ctx ends.
func Examine(ctx context.Context, dev vram.Device, folder string) ([]Check, error) {
	if info, err := os.Stat(folder); err != nil {
		return nil, fmt.Errorf("%w; give the folder that holds your models", err)
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is no folder; give the folder that holds your models", folder)
	}
	root := os.DirFS("/")
	checks := checkDriver(cuda.Library)
	checks = append(checks, checkLink(dev)...)
	checks = append(checks, checkHugePages(root), checkMemory(sysinfo.Memory()), checkMappings(root))
	checks = append(checks, checkDisk(ctx, folder, freeSpace(folder))...)
	return checks, context.Cause(ctx)
}

func passed(name, format string, args ...any) Check {
	return Check{Name: name, Status: OK, Detail: fmt.Sprintf(format, args...)}
}

func skipped(name, why string) Check { return Check{Name: name, Status: Skipped, Detail: why} }

func warning(name, detail, remedy string) Check { return Check{name, Warn, detail, remedy, 0} }

// warn turns c into a warning.
func (c Check) warn(remedy string) Check {
	c.Status, c.Remedy = Warn, remedy
	return c
}

func measured(name string, speed float64, how string) Check {
	return Check{Name: name, Status: OK, Detail: fmt.Sprintf("%.3g GB/s %s", speed/1e9, how), Speed: speed}
}
