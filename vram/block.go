package vram

// Alignment is that of every block's address.
const Alignment = 256

// Block is memory that may or may not be there at a given time. It goes
// through Take, Bind and Free, any number of times, and at last Retire.
type Block struct {
	home Ptr
	kind kind

	// Guarded by Pool.mu. mapped is written under Pool.mapping too.
	slot   *slot
	mapped *slab  // what home leads to, which may by now hold another block
	uses   Fences // work that goes through the block's address
}

// kind is the shape of a slab. Only slots of one kind can replace each other.
type kind struct {
	slab, slot int64
	floating   bool
}

func (k kind) slots() int64 { return k.slab / k.slot }
func (k kind) share() int64 { return k.slab / k.slots() }

// Fixed returns a block that always lies at home, an address reserved by the
// caller. Both home and size are multiples of the device's granule.
func Fixed(home Ptr, size int64) *Block {
	return &Block{home: home, kind: kind{slab: size, slot: size}}
}

// Floating returns a block of any size that gets its address from Bind. It
// shares the smallest slab that wastes at most a 32nd.
func Floating(size, granule int64) *Block {
	k := kind{slot: roundUp(size, Alignment), floating: true}
	for n := int64(1); k.slab == 0 || k.slab%k.slot > k.slab/32; n++ {
		k.slab = roundUp(n*k.slot, granule)
	}
	return &Block{kind: k}
}

// Cost returns the block's share of its slab.
func (b *Block) Cost() int64 { return b.kind.share() }

// Footprint returns the least budget that holds all the blocks at once.
func Footprint(blocks []*Block) int64 { return footprint(map[kind]int64{}, blocks) }

// footprint adds the blocks to a count of the slots needed, and returns the slabs for those.
func footprint(needed map[kind]int64, blocks []*Block) (bytes int64) {
	for _, b := range blocks {
		needed[b.kind]++
	}
	for k, n := range needed {
		bytes += roundUp(max(n, 0), k.slots()) / k.slots() * k.slab
	}
	return bytes
}

func roundUp(n, step int64) int64 { return (n + step - 1) / step * step }
