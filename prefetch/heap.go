package prefetch

// fanOut is wide because each level that an item moves touches another block.
const fanOut = 8

// blockHeap orders blocks by a key and then by rank, lowest first. It keeps
// both beside the pointer, so that comparing touches no block.
type blockHeap struct {
	key   func(*Block) float64
	slot  int // of Block.inQueues
	items []heapItem
}

type heapItem struct {
	key   float64
	rank  float32
	block *Block
}

func (a *heapItem) before(b *heapItem) bool {
	return a.key < b.key || a.key == b.key && a.rank < b.rank
}

func (h *blockHeap) push(b *Block) {
	h.items = append(h.items, heapItem{})
	h.settle(len(h.items)-1, heapItem{h.key(b), b.rank, b})
}

func (h *blockHeap) remove(b *Block) {
	end := len(h.items) - 1
	last := h.items[end]
	h.items[end], h.items = heapItem{}, h.items[:end]
	if last.block != b {
		h.settle(int(b.inQueues[h.slot]), last)
	}
}

// settle puts item where it belongs, starting from a hole at i.
func (h *blockHeap) settle(i int, item heapItem) {
	for ; i > 0 && item.before(&h.items[(i-1)/fanOut]); i = (i - 1) / fanOut {
		h.put(i, h.items[(i-1)/fanOut])
	}
	for first := fanOut*i + 1; first < len(h.items); first = fanOut*i + 1 {
		least := first
		for child := first + 1; child < min(first+fanOut, len(h.items)); child++ {
			if h.items[child].before(&h.items[least]) {
				least = child
			}
		}
		if !h.items[least].before(&item) {
			break
		}
		h.put(i, h.items[least])
		i = least
	}
	h.put(i, item)
}

func (h *blockHeap) put(i int, item heapItem) {
	h.items[i], item.block.inQueues[h.slot] = item, int32(i)
}
