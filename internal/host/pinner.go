package host

import (
	"errors"
	"sync"

	"github.com/tierstore/tierstore/vram"
)

// pinner pins through the first device that is not lost. What one GPU has pinned serves all.
type pinner struct {
	devices []Device
	by      sync.Map // the vram.Device that pinned each buffer, by its first byte
}

func (p *pinner) Pin(mem []byte) (err error) {
	for _, d := range p.devices {
		if err = d.Pin(mem); err == nil {
			p.by.Store(&mem[0], d.Device)
		}
		if !errors.Is(err, vram.ErrLost) {
			break
		}
	}
	return err
}

func (p *pinner) Unpin(mem []byte) error {
	dev, _ := p.by.LoadAndDelete(&mem[0])
	return dev.(vram.Device).Unpin(mem)
}
