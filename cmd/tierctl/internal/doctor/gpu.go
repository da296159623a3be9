package doctor

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/probe"
	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/vram"
)

const (
	// slowLink is a little under what 16 lanes of PCIe 3 give.
	slowLink = 10e9
	pinTrial = 64 << 20
)

// checkDriver checks the driver, and each device that it shows.
func checkDriver(library string) []Check {
	driver, err := cuda.Load(library)
	if errors.Is(err, cuda.ErrBroken) {
		return []Check{warning("driver", err.Error(), "mend the driver; until then, weights stay in RAM"), skipped("devices", "no working driver")}
	}
	if err != nil {
		return []Check{
			warning("driver", err.Error(),
				"for a GPU, install NVIDIA's driver, start a container with --gpus all, and check CUDA_VISIBLE_DEVICES; without one, weights stay in RAM"),
			skipped("devices", "no driver"),
		}
	}
	checks := []Check{passed("driver", "CUDA %d.%d, %d device(s)", driver.Version/1000, driver.Version%1000/10, driver.Devices)}
	for i := range driver.Devices {
		checks = append(checks, checkDevice(driver, i))
	}
	return checks
}

func checkDevice(driver *cuda.Driver, ordinal int) Check {
	const remedy = "see the device's state, and what holds its memory, with nvidia-smi"
	name := fmt.Sprintf("cuda:%d", ordinal)
	gpu, err := driver.Open(ordinal)
	if err != nil {
		return warning(name, err.Error(), remedy)
	}
	free, total, err := gpu.Memory()
	if err := errors.Join(err, gpu.Close()); err != nil {
		return warning(name, err.Error(), remedy)
	}
	c := passed(name, "%s, %s free of %s", gpu.Name, size.Format(free), size.Format(total))
	if gpu.Integrated {
		c.Detail += ", shared with the CPU"
	}
	if free < total/2 {
		return c.warn(remedy)
	}
	return c
}

// checkLink checks pinning, and then the copies that need it.
func checkLink(dev vram.Device) []Check {
	if dev == nil || dev.Info().Host {
		return []Check{skipped("pinning", "no GPU in use"), skipped("link", "no GPU in use")}
	}
	name := dev.Info().Name
	if err := tryPinning(dev); err != nil {
		return []Check{
			warning("pinning", err.Error(), "free some RAM, or lift the limit on locked memory: ulimit -l unlimited, or docker run --ulimit memlock=-1"),
			skipped("link", "it needs pinned memory"),
		}
	}
	return []Check{passed("pinning", "%s pinned for %s", size.Format(pinTrial), name), checkCopies(dev)}
}

func tryPinning(dev vram.Device) error {
	mem, err := unix.Mmap(-1, 0, pinTrial, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	if err = dev.Pin(mem); err == nil {
		err = dev.Unpin(mem)
	}
	return errors.Join(err, unix.Munmap(mem))
}

func checkCopies(dev vram.Device) Check {
	speed, err := probe.LinkSpeed(dev)
	if err != nil {
		return warning("link", err.Error(), "the test needs 128 MiB free on the device; see what holds it with nvidia-smi")
	}
	c := measured("link", speed, "from pinned memory to "+dev.Info().Name)
	switch {
	case settings.IsSim(dev.Info().Name):
		c.Detail += ", which is simulated"
	case speed < slowLink:
		return c.warn("compare the link's current and greatest width and generation in nvidia-smi -q, and use a slot with 16 lanes")
	}
	return c
}
