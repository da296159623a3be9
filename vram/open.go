package vram

import (
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/tierstore/tierstore/internal/cuda"
)

// Open opens a device by name. "cuda:N" is a GPU, "cuda" the first, "sim" or "sim:N" a
// simulator with default options, and "none" the host's memory. "auto" and "" mean "cuda:0"
// where a driver answers, and else "none".
func Open(name string) (Device, error) {
	switch name {
	case "", "auto":
		dev, err := openCUDA(cuda.Library, 0)
		switch {
		case errors.Is(err, cuda.ErrBroken):
			return openHost(err)
		case errors.Is(err, cuda.ErrNoDriver):
			return openHost(nil)
		}
		return dev, err
	case "cuda":
		return openCUDA(cuda.Library, 0)
	case "none":
		return openHost(nil)
	}
	if isSimName(name) {
		return NewSim(SimOptions{Name: name})
	}
	if ordinal, ok := numbered(name, "cuda"); ok {
		return openCUDA(cuda.Library, ordinal)
	}
	return nil, unknownDevice(name)
}

func numbered(name, kind string) (int, bool) {
	number, ok := strings.CutPrefix(name, kind+":")
	ordinal, err := strconv.ParseUint(number, 10, 16)
	return int(ordinal), ok && err == nil
}

func isSimName(name string) bool {
	_, ok := numbered(name, "sim")
	return ok || name == "sim"
}

func unknownDevice(name string) error {
	return fmt.Errorf("%w: %q is no device name; use auto, cuda:N, sim or none", ErrNoDevice, name)
}

// OpenLike opens the device that another process describes so.
func OpenLike(other Info) (Device, error) {
	switch {
	case other.Name == "none":
		return openHost(nil)
	case isSimName(other.Name):
		return NewSim(SimOptions{Name: other.Name, Granule: other.Granule})
	}
	driver, err := cuda.Load(cuda.Library)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoDevice, err)
	}
	if uuid, err := hex.DecodeString(other.UUID); err == nil && len(uuid) == 16 {
		if ordinal := driver.Find([16]byte(uuid)); ordinal >= 0 {
			return openGPU(driver, ordinal)
		}
	}
	return nil, fmt.Errorf("%w: this process cannot see the GPU with the UUID %s; check CUDA_VISIBLE_DEVICES", ErrNoDevice, other.UUID)
}
