package vram_test

import (
	"errors"
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/vram"
)

func TestSimReportsLeaks(t *testing.T) {
	for want, leak := range map[string]func(vram.Device) error{
		"65536 bytes": func(d vram.Device) error { _, err := d.Create(unit); return err },
		"1 address":   func(d vram.Device) error { _, err := d.Reserve(unit); return err },
		"1 pinned":    func(d vram.Device) error { return d.Pin(make([]byte, 1)) },
		"1 events":    func(d vram.Device) error { _, err := d.NewEvent(false); return err },
		"1 streams":   func(d vram.Device) error { _, err := d.NewStream(); return err },
	} {
		dev, err := vram.Open("sim")
		check(t, err)
		check(t, leak(dev))
		if err := dev.Close(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Close should report %q: %v", want, err)
		}
	}
}

func TestSimKeepsNothingThatTheHostCannotBack(t *testing.T) {
	dev := open(t, "sim") // whose Close reports leaks
	unwritable, err := unix.MemfdCreate("unwritable", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	check(t, err)
	_, err = unix.FcntlInt(uintptr(unwritable), unix.F_ADD_SEALS, unix.F_SEAL_WRITE)
	check(t, errors.Join(err, unix.Dup3(unwritable, vram.MemoryFile(dev), unix.O_CLOEXEC), unix.Close(unwritable)))
	if _, err := dev.Create(unit); !errors.Is(err, vram.ErrOutOfMemory) {
		t.Errorf("Create: %v", err)
	}
}

func TestSimIsLostToAnIllegalAddress(t *testing.T) {
	dev, err := vram.Open("sim")
	check(t, err)
	unmapped, err := dev.Reserve(unit)
	check(t, err)
	check(t, dev.Upload(0, unmapped, make([]byte, page)))
	for _, err := range []error{dev.Sync(0), dev.Compute(0, 0, 0, 0, 0), errors.Join(dev.Unreserve(unmapped, unit), dev.Close())} {
		if err == nil || !strings.Contains(err.Error(), "illegal address") {
			t.Errorf("after the fault: %v", err)
		}
	}
}

func TestSimStreamsShareTheLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dev, err := vram.NewSim(vram.SimOptions{Link: page})
		check(t, err)
		t.Cleanup(func() { check(t, dev.Close()) })
		at, data, other := alloc(t, dev, 2*page), noise(t, dev, page), newStream(t, dev)
		began := time.Now()
		check(t, errors.Join(dev.Upload(0, at, data), dev.Upload(other, at+page, data), dev.Sync(0), dev.Sync(other)))
		if took := time.Since(began); took != 2*time.Second {
			t.Errorf("two copies of a second each took %v", took)
		}
	})
}

func TestSimRefusesBadOptions(t *testing.T) {
	for _, opts := range []vram.SimOptions{{Memory: -1}, {Link: -1}, {Link: math.NaN()}, {Granule: page}, {Granule: 3 * unit}} {
		if _, err := vram.NewSim(opts); err == nil {
			t.Errorf("NewSim took %+v", opts)
		}
	}
}
