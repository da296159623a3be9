package settings

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tierstore/tierstore/internal/cuda"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/vram"
)

// MaxDevices is the most that one store takes.
const MaxDevices = 64

// DeviceNames splits a list such as "cuda:0,cuda:1". "all" is every GPU, or "auto" if there is none.
func DeviceNames(list string) ([]string, error) {
	if list == "all" {
		driver, err := cuda.Load(cuda.Library)
		if err != nil || driver.Devices == 0 {
			return []string{"auto"}, nil // which tells a broken driver from none
		}
		names := make([]string, driver.Devices)
		for i := range names {
			names[i] = fmt.Sprintf("cuda:%d", i)
		}
		return names, nil
	}
	if n := strings.Count(list, ",") + 1; n > MaxDevices {
		return nil, fmt.Errorf("%w: a store takes up to %d devices, not %d", errs.ErrArgument, MaxDevices, n)
	}
	names := strings.Split(list, ",")
	for i := range names {
		names[i] = strings.TrimSpace(names[i])
	}
	if len(names) > 1 && slices.ContainsFunc(names, func(name string) bool { return slices.Contains([]string{"", "auto", "all", "none"}, name) }) {
		return nil, fmt.Errorf("%w: %s is no list of devices; name each, as in cuda:0,cuda:1", errs.ErrArgument, errs.Quote(list))
	}
	return names, nil
}

// OpenDevices opens each device of a list. A simulator gets room for a budget of that many bytes.
func OpenDevices(list string, budget int64) (devices []vram.Device, err error) {
	names, err := DeviceNames(list)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		var dev vram.Device
		if IsSim(name) && budget > 0 {
			dev, err = vram.NewSim(vram.SimOptions{Name: name, Memory: max(budget, budget+(4<<30))})
		} else {
			dev, err = vram.Open(name)
		}
		if err != nil {
			return nil, errors.Join(err, CloseDevices(devices))
		}
		devices = append(devices, dev)
	}
	return devices, nil
}

// CloseDevices closes each.
func CloseDevices(devices []vram.Device) (err error) {
	for _, dev := range devices {
		err = errors.Join(err, dev.Close())
	}
	return err
}

// CheckDevices refuses devices that cannot be one store's: they share their blocks, so they must be of a kind.
func CheckDevices(devices []vram.Device) error {
	if len(devices) == 0 || len(devices) > MaxDevices || slices.Contains(devices, nil) {
		return fmt.Errorf("%w: a store takes from 1 to %d devices, none of them nil", errs.ErrArgument, MaxDevices)
	}
	first := devices[0].Info()
	for i, dev := range devices {
		if err := context.Cause(dev.Alive()); err != nil {
			return err
		}
		info := dev.Info()
		if i > 0 && (info.Host || first.Host || IsSim(info.Name) != IsSim(first.Name) || info.Granule != first.Granule || info.Integrated != first.Integrated) {
			return fmt.Errorf("%w: %s and %s are not of a kind; give each a store of its own", errs.ErrArgument, first.Name, info.Name)
		}
	}
	return nil
}

// IsSim reports whether a device's name, or a list of them, is a simulator's.
func IsSim(name string) bool { return strings.HasPrefix(name, "sim") }

// Labels returns names that tell devices apart. One that is listed again is numbered: cuda:0, cuda:0#2.
func Labels(devices []vram.Device) []string {
	names := make([]string, len(devices))
	for i, dev := range devices {
		names[i] = dev.Info().Name
	}
	return Numbered(names)
}

// Numbered is Labels for devices that are not open.
func Numbered(names []string) []string {
	labels, seen := slices.Clone(names), map[string]int{}
	for i := range labels {
		if seen[labels[i]]++; seen[labels[i]] > 1 {
			labels[i] = fmt.Sprintf("%s#%d", labels[i], seen[labels[i]])
		}
	}
	return labels
}

// Smallest returns the device with the least memory, of which a share is taken when one number must serve them all.
func Smallest(devices []vram.Device) vram.Device {
	total := func(dev vram.Device) int64 {
		_, total, _ := dev.Memory() // one that fails comes first, and fails again for whoever takes the share
		return total
	}
	return slices.MinFunc(devices, func(a, b vram.Device) int { return cmp.Compare(total(a), total(b)) })
}

// Quota works out what one client may hold. A share is of the smallest device.
func Quota(written size.Size, devices []vram.Device) (int64, error) {
	quota, err := written.Budget(func() (int64, error) {
		_, total, err := Smallest(devices).Memory()
		return total, err
	})
	return quota, named("the clients' quota", err)
}
