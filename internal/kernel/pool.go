package kernel

import (
	"sync/atomic"
	"unsafe"

	"github.com/tierstore/tierstore/prefetch"
	"github.com/tierstore/tierstore/vram"
)

// Pool is the slots and cells of some layers' experts, and where their bytes come from.
type Pool struct {
	prefetch.SlotShape
	Items      []Item
	Sources    []Source // layer after layer
	CellMemory vram.Ptr
	CellBytes  int64
	State      vram.Ptr // of StateSize bytes
	Report     *Report  // in pinned RAM

	twin *prefetch.Slots // where the host runs the policy
}

// Item is a tensor of an expert. At is its offset in the expert's raw form, and First its address in slot 0.
type Item struct {
	At, Bytes int64
	First     vram.Ptr
	Stride    int64
}

// Source is an expert in pinned RAM: one parcel, or with no pieces its raw form.
type Source struct {
	At            vram.Ptr
	Bytes, Pieces uint32
}

// Report is what a pool has done since it was reset.
type Report struct{ Chosen, Fetched, FetchedBytes, OutOfRange atomic.Uint64 }

// The structs of experts.cu.
type (
	poolState struct {
		layers, experts, slots, cells, items, _ uint32
		_                                       [4]uint32
		cellMemory                              vram.Ptr
		cellBytes                               int64
		all, places, item                       vram.Ptr
		transfers                               [2]vram.Ptr
		slotMap, wanted, report                 vram.Ptr
		_                                       [4]uint64
	}
	expertState struct {
		Source
		_, _       uint32
		slot, cell int32
	}
	placeState struct {
		expert  int32
		_, _, _ uint32
	}
	transferState [4]uint32
)

// state lays out what the kernels keep of a pool, and returns its size too.
func (p *Pool) state() (s poolState, size int64) {
	s = poolState{
		layers: uint32(p.Layers), experts: uint32(p.Experts), slots: uint32(p.Slots), cells: uint32(p.Cells), items: uint32(len(p.Items)),
		cellMemory: p.CellMemory, cellBytes: p.CellBytes, report: vram.Ptr(unsafe.Pointer(p.Report)),
	}
	next := func(n int, each uintptr) (at vram.Ptr) {
		at, size = p.State+vram.Ptr(size), (size+int64(n)*int64(each)+255)&^255
		return at
	}
	next(1, unsafe.Sizeof(s))
	s.all = next(p.Layers*p.Experts, unsafe.Sizeof(expertState{}))
	s.places = next(p.Slots+p.Cells, unsafe.Sizeof(placeState{}))
	s.item = next(len(p.Items), unsafe.Sizeof(Item{}))
	for i := range s.transfers {
		s.transfers[i] = next(p.Experts, unsafe.Sizeof(transferState{}))
	}
	s.slotMap, s.wanted = next(p.Experts, 4), next(p.Experts, 4)
	return s, size
}

// StateSize depends on the shape and the number of items alone.
func (p *Pool) StateSize() int64 {
	_, size := p.state()
	return size
}

// Map returns the address of an int32 for each expert of a layer: its slot if the latest call brought it, and else -1.
func (p *Pool) Map() vram.Ptr {
	s, _ := p.state()
	return s.slotMap
}

// Reset empties the pool, and writes into image what must then be copied to State. No work may be using it.
func (p *Pool) Reset(image []byte) {
	s, _ := p.state()
	clear(image)
	Words[poolState](image)[0] = s
	for i, source := range p.Sources {
		Words[expertState](image[s.all-p.State:])[i] = expertState{Source: source, slot: prefetch.Nowhere, cell: prefetch.Nowhere}
	}
	for i := range p.Slots + p.Cells {
		Words[placeState](image[s.places-p.State:])[i].expert = prefetch.Nowhere
	}
	for i := range p.Experts {
		Words[int32](image[s.slotMap-p.State:])[i] = prefetch.Nowhere
	}
	copy(Words[Item](image[s.item-p.State:]), p.Items)
	*p.Report, p.twin = Report{}, prefetch.NewSlots(p.SlotShape)
}
