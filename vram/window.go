package vram

// window is a range of addresses that shows one handle. After an error, it
// still knows what it holds, so open and close can be called again.
type window struct {
	at     Ptr
	mapped bool
}

// open does nothing if the window is open.
func (w *window) open(dev Device, size int64, h Handle, mapAt func(Ptr, int64, Handle) error) (err error) {
	if w.at == 0 {
		if w.at, err = dev.Reserve(size); err != nil {
			return err
		}
	}
	if !w.mapped {
		err = mapAt(w.at, size, h)
		w.mapped = err == nil
	}
	return err
}

func (w *window) close(dev Device, size int64, unmap func(Ptr, int64) error) error {
	if w.mapped {
		if err := unmap(w.at, size); err != nil {
			return err
		}
		w.mapped = false
	}
	if w.at != 0 {
		if err := dev.Unreserve(w.at, size); err != nil {
			return err
		}
		w.at = 0
	}
	return nil
}
