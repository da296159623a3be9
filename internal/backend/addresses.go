package backend

import (
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/catalog"
	"github.com/tierstore/tierstore/internal/declare"
	"github.com/tierstore/tierstore/vram"
)

// Addresses are where a model's blocks lie on a device.
type Addresses struct {
	Blocks []*vram.Block

	manifest *catalog.Manifest
	dev      vram.Device
	base     vram.Ptr // of the dense range
	reserved bool
	bound    []atomic.Uintptr // of each block, as of its latest Bound
}

// Reserve reserves the dense range. Nothing is mapped there yet.
func Reserve(dev vram.Device, m *catalog.Manifest) (_ *Addresses, err error) {
	a := &Addresses{manifest: m, dev: dev}
	if a.reserved = m.DenseSize > 0; a.reserved {
		if a.base, err = dev.Reserve(m.DenseSize); err != nil {
			return nil, err
		}
	}
	for _, cut := range m.Cuts() {
		for i := range cut.Blocks {
			a.Blocks = append(a.Blocks, declare.Memory(cut, i, a.base))
		}
	}
	a.bound = make([]atomic.Uintptr, len(a.Blocks))
	return a, nil
}

// Unreserve can be called again, but not concurrently.
func (a *Addresses) Unreserve() (err error) {
	if a.reserved {
		err = a.dev.Unreserve(a.base, a.manifest.DenseSize)
		a.reserved = err != nil
	}
	return err
}

// Bound notes where a block now lies.
func (a *Addresses) Bound(block int, at vram.Ptr) { a.bound[block].Store(uintptr(at)) }

// At returns what Bound last noted.
func (a *Addresses) At(block int) vram.Ptr { return vram.Ptr(a.bound[block].Load()) }

// Base returns the address from which the items of a leased group that has any bytes are offset.
func (a *Addresses) Base(group int) vram.Ptr {
	if g := &a.manifest.Groups[group]; g.Expert {
		return a.At(g.Blocks[0])
	}
	return a.base
}

// Memory returns a group's blocks.
func (a *Addresses) Memory(group int) []*vram.Block {
	blocks := a.manifest.Groups[group].Blocks
	memory := make([]*vram.Block, len(blocks))
	for i, b := range blocks {
		memory[i] = a.Blocks[b]
	}
	return memory
}

// Footprint returns what the largest group takes.
func (a *Addresses) Footprint() (bytes int64) {
	for g := range a.manifest.Groups {
		bytes = max(bytes, vram.Footprint(a.Memory(g)))
	}
	return bytes
}
