package main

import (
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/settings"
	"github.com/tierstore/tierstore/vram"
)

// simMemory is the size of a simulated device, unless the budget is larger.
const simMemory = 4 << 30

var errDeviceName = errors.New("use auto, cuda:N, sim or none")

// defineDevice adds --device to a command that works on one.
func (f *storeFlags) defineDevice(cmd *cobra.Command, usage string) {
	parse := func(text string) (string, error) {
		switch {
		case text == "all" || strings.Contains(text, ","):
			return "", errors.New(cmd.Name() + " takes one device; run it once for each")
		case !isDevice(text):
			return "", errDeviceName
		}
		return text, nil
	}
	define(cmd, &f.device, parse, "device NAME", usage, "auto", "cuda:0", "sim", "none")
}

// defineDevices adds --device to a command that takes a list.
func (f *storeFlags) defineDevices(cmd *cobra.Command, usage string) {
	define(cmd, &f.device, parseDevices, "device NAME", usage, "auto", "all", "cuda:0", "sim", "none")
}

func isDevice(name string) bool {
	kind, number, _ := strings.Cut(name, ":")
	_, err := strconv.ParseUint(number, 10, 16)
	return (kind == "cuda" || kind == "sim") && err == nil || slices.Contains([]string{"auto", "cuda", "sim", "none"}, name)
}

func parseDevices(list string) (string, error) {
	if list == "all" {
		return list, nil
	}
	names, err := settings.DeviceNames(list)
	for _, name := range names {
		if !isDevice(name) {
			return "", errors.New(errDeviceName.Error() + "; for several, a list such as cuda:0,cuda:1, or all")
		}
		if settings.IsSim(name) != settings.IsSim(names[0]) {
			return "", errors.New("GPUs and simulators cannot share a store; list one kind")
		}
	}
	return strings.Join(names, ","), err
}

// repetition is the "#2" by which a running store tells a device that is listed again.
var repetition = regexp.MustCompile(`#\d+$`)

// parseLabels reads a running store's names for some of its devices. For all of them it returns none.
func parseLabels(list string) ([]string, error) {
	if list == "all" {
		return nil, nil
	}
	labels := strings.Split(strings.ReplaceAll(list, " ", ""), ",")
	for i, label := range labels {
		if label == "auto" || !isDevice(repetition.ReplaceAllString(label, "")) {
			return nil, errors.New("name devices as 'tierctl ls' does, such as cuda:1")
		}
		labels[i] = fullName(label)
	}
	return labels, nil
}

func fullName(device string) string {
	if device == "cuda" {
		return "cuda:0"
	}
	return device
}

// automatic reports whether the flag leaves it open if there is a GPU.
func (f *storeFlags) automatic() bool {
	return f.device == "" || f.device == "auto" || f.device == "all"
}

func (f *storeFlags) openDevices() (devices []vram.Device, err error) {
	names, err := settings.DeviceNames(f.device)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		dev, err := f.openDevice(name)
		if err != nil {
			return nil, errors.Join(err, settings.CloseDevices(devices))
		}
		devices = append(devices, dev)
	}
	return devices, nil
}

func (f *storeFlags) openDevice(name string) (vram.Device, error) {
	if settings.IsSim(name) {
		return vram.NewSim(vram.SimOptions{Name: name, Memory: max(simMemory, f.vram.Bytes), Link: float64(f.simLink)})
	}
	if f.simLink != 0 {
		return nil, usagef("--sim-link needs --device sim")
	}
	return vram.Open(name)
}
