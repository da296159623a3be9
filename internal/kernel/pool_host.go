package kernel

import (
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// This file does what experts.cu does, for a device whose memory the host can address.

func (c Call) choice(i int) int64 {
	if c.Wide {
		return Words[int64]((c.Choices + vram.Ptr(8*i)).Host(8))[0]
	}
	return int64(Words[int32]((c.Choices + vram.Ptr(4*i)).Host(4))[0])
}

func (c Call) setSlot(i int, slot int32) {
	if c.Wide {
		Words[int64]((c.Slots + vram.Ptr(8*i)).Host(8))[0] = int64(slot)
	} else {
		Words[int32]((c.Slots + vram.Ptr(4*i)).Host(4))[0] = slot
	}
}

func (c Call) covers(expert int64) bool { return int64(c.First) <= expert && expert < int64(c.End) }

func (p *Pool) wanted(c Call) []bool {
	wanted := make([]bool, p.Experts)
	for i := range c.Count {
		if e := c.choice(i); c.covers(e) {
			wanted[e] = true
		}
	}
	return wanted
}

func (p *Pool) bring(c Call) error {
	wanted := p.wanted(c)
	if err := p.transfer(c.Layer, p.twin.Choose(c.Layer, wanted, c.End-c.First == p.Experts)); err != nil {
		return err
	}
	slots := Words[int32](p.Map().Host(4 * int64(p.Experts)))
	for e := range slots {
		if slots[e] = prefetch.Nowhere; wanted[e] {
			slots[e] = int32(p.twin.Slot(c.Layer, e))
			p.Report.Chosen.Add(1)
		}
	}
	for i := range c.Count {
		e, slot := c.choice(i), int32(prefetch.Nowhere)
		if c.covers(e) {
			slot = slots[e]
		} else if c.First == 0 && (e < prefetch.Nowhere || e >= int64(p.Experts)) {
			p.Report.OutOfRange.Add(1)
		}
		if c.Slots != 0 {
			c.setSlot(i, slot)
		}
	}
	return nil
}

func (p *Pool) ahead(c Call, most int) error {
	wanted := p.wanted(c)
	for e := c.First; e < c.End && c.Choices == 0; e++ {
		wanted[e] = true
	}
	return p.transfer(c.Layer, p.twin.Ahead(c.Layer, wanted, most))
}

func (p *Pool) transfer(layer int, transfers []prefetch.Transfer) error {
	for _, t := range transfers {
		source := p.Sources[layer*p.Experts+t.Expert]
		data := source.At.Host(int64(source.Bytes))
		if t.FromRAM {
			p.Report.Fetched.Add(1)
			p.Report.FetchedBytes.Add(uint64(source.Bytes))
		}
		if t.Cell != prefetch.Nowhere {
			cell := (p.CellMemory + vram.Ptr(int64(t.Cell)*p.CellBytes)).Host(int64(source.Bytes))
			if t.FromRAM {
				copy(cell, data)
			}
			data = cell
		}
		if t.Slot != prefetch.Nowhere {
			if err := p.fill(t.Slot, data, int(source.Pieces)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *Pool) fill(slot int, data []byte, pieces int) error {
	raw := data
	if pieces > 0 {
		var size int64
		for _, item := range p.Items {
			size = max(size, item.At+item.Bytes)
		}
		raw = make([]byte, size)
		if err := codec.Packed.Decode(data, pieces, func(off uint64, _ int) []byte { return raw[min(off, uint64(size)):] }); err != nil {
			return err
		}
	}
	for _, item := range p.Items {
		copy((item.First + vram.Ptr(int64(slot)*item.Stride)).Host(item.Bytes), raw[item.At:])
	}
	return nil
}
