// Package settings turns what people write, such as 50% and ~/x, into the bytes and paths of a
// store's options. The command line, the C library and the control socket all read them here.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/tierstore/tierstore/internal/home"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

// Written are settings as they were given. A zero field stands for its default.
type Written struct {
	VRAM      size.Size // a share is of the device's memory
	RAM       size.Size // a share is of the tightest limit
	CacheSize size.Size // a share is of the cache folder's disk

	CacheDir, Socket, Trace string
}

// Resolved are settings as a store takes them. A zero field still stands for its default.
type Resolved struct {
	VRAM, RAM, CacheSize    int64
	CacheDir, Socket, Trace string
}

// Resolve works out shares and home folders. Without a device, a share of VRAM is left at zero.
func (w Written) Resolve(dev vram.Device) (r Resolved, err error) {
	path := func(name, written string) string {
		expanded, pathErr := home.Expand(written)
		err = cmp.Or(err, named(name, pathErr))
		return expanded
	}
	bytes := func(name string, written size.Size, total func() (int64, error)) int64 {
		n, sizeErr := written.Budget(total)
		err = cmp.Or(err, named(name, sizeErr))
		return n
	}
	r.CacheDir = path("the cache folder", cmp.Or(w.CacheDir, os.Getenv("TIERSTORE_CACHE_DIR")))
	r.Socket = path("the socket", w.Socket)
	r.Trace = path("the trace", w.Trace)
	if dev != nil || w.VRAM.Percent == 0 {
		r.VRAM = bytes("the VRAM budget", w.VRAM, func() (int64, error) {
			_, total, err := dev.Memory()
			return total, err
		})
	}
	r.RAM = bytes("the RAM budget", w.RAM, func() (int64, error) {
		mem, err := sysinfo.Memory()
		return mem.Total, err
	})
	r.CacheSize = bytes("the cache size", w.CacheSize, func() (int64, error) {
		return nvme.NewCache(nvme.CacheOptions{Dir: r.CacheDir}, stats.New(nil)).DiskSize()
	})
	return r, err
}

func named(setting string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", setting, err)
}

// ParseBudget refuses zero, which a store would take for "use the default".
func ParseBudget(text string) (size.Size, error) {
	s, err := size.Parse(text)
	if err == nil && s == (size.Size{}) {
		err = errors.New("a budget must be above zero; leave it out for the default")
	}
	return s, err
}

// ParseReads reads the name of a way to read files.
func ParseReads(text string) (nvme.Mode, error) {
	switch text {
	case "auto":
		return nvme.Auto, nil
	case "nomap":
		return nvme.NoMap, nil
	case "buffered":
		return nvme.Buffered, nil
	}
	return 0, errors.New("use auto, nomap or buffered")
}

// DeviceWarnings says why the device "auto" became dev, if that was not for the lack of a GPU.
func DeviceWarnings(dev vram.Device) []string {
	if host, ok := dev.(interface{ DriverFault() error }); ok && host.DriverFault() != nil {
		return []string{fmt.Sprintf("going on without a GPU: %v", host.DriverFault())}
	}
	return nil
}
