package tiered_test

import "github.com/tierstore/tierstore/vram"

// faultyDevice gives a real device the simulator's scripted faults, on the calls that every load makes.
type faultyDevice struct {
	vram.Device
	fault func(call string) error
}

func (d faultyDevice) unlessFaulty(call string, do func() error) error {
	if err := d.fault(call); err != nil {
		return err
	}
	return do()
}

func (d faultyDevice) Create(size int64) (h vram.Handle, err error) {
	err = d.unlessFaulty("Create", func() error { h, err = d.Device.Create(size); return err })
	return h, err
}

func (d faultyDevice) Map(at vram.Ptr, size int64, h vram.Handle) error {
	return d.unlessFaulty("Map", func() error { return d.Device.Map(at, size, h) })
}

func (d faultyDevice) Pin(mem []byte) error {
	return d.unlessFaulty("Pin", func() error { return d.Device.Pin(mem) })
}

func (d faultyDevice) Record(e vram.Event, s vram.StreamID) error {
	return d.unlessFaulty("Record", func() error { return d.Device.Record(e, s) })
}

func (d faultyDevice) Wait(s vram.StreamID, e vram.Event) error {
	return d.unlessFaulty("Wait", func() error { return d.Device.Wait(s, e) })
}

func (d faultyDevice) Upload(s vram.StreamID, dst vram.Ptr, src []byte) error {
	return d.unlessFaulty("Upload", func() error { return d.Device.Upload(s, dst, src) })
}
