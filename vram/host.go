package vram

import (
	"context"
	"math"
	"time"

	"github.com/tierstore/tierstore/internal/health"
	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/stats"
)

// host is the device "none". Its memory is RAM and its work is done before the
// call returns, so its streams and events have nothing to do.
type host struct {
	*hostMemory
	health      *health.Monitor
	driverFault error
}

func openHost(driverFault error) (Device, error) {
	mem, err := newHostMemory()
	if err != nil {
		return nil, err
	}
	return host{mem, health.NewMonitor("none"), driverFault}, nil
}

// DriverFault returns how the driver failed, if that is why "auto" chose this device.
func (h host) DriverFault() error { return h.driverFault }

func (host) Info() Info {
	return Info{Name: "none", Model: "host memory", Granule: hostGranule, GPU: -1, Host: true, Integrated: true}
}

func (host) Memory() (free, total int64, err error) {
	mem, err := sysinfo.Memory()
	return mem.Available, mem.Total, err
}

func (h host) Create(size int64) (Handle, error) { return h.createWithin(size, math.MaxInt64) }

func (h host) monitor() *health.Monitor   { return h.health }
func (h host) Health() stats.HealthReport { return h.health.Report() }
func (h host) Alive() context.Context     { return h.health.Alive() }

func (host) Pin([]byte) error                         { return nil }
func (host) Unpin([]byte) error                       { return nil }
func (host) NewStream() (StreamID, error)             { return 0, nil }
func (host) DestroyStream(StreamID) error             { return nil }
func (host) Sync(StreamID) error                      { return nil }
func (host) NewEvent(bool) (Event, error)             { return 0, nil }
func (host) DestroyEvent(Event) error                 { return nil }
func (host) Record(Event, StreamID) error             { return nil }
func (host) Wait(StreamID, Event) error               { return nil }
func (host) Await(Event, time.Duration) (bool, error) { return true, nil }
func (host) Time(Event) (time.Duration, error)        { return 0, nil }

func (host) Call(_ StreamID, kernel func() error) error { return kernel() }

func (host) Upload(_ StreamID, dst Ptr, src []byte) error {
	copy(dst.Host(int64(len(src))), src)
	return nil
}

func (host) Download(_ StreamID, dst []byte, src Ptr) error {
	copy(dst, src.Host(int64(len(dst))))
	return nil
}

func (host) Compute(_ StreamID, d time.Duration, dst, src Ptr, size int64) error {
	time.Sleep(d)
	copy(dst.Host(size), src.Host(size))
	return nil
}
