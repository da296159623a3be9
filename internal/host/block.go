package host

import "github.com/tierstore/tierstore/prefetch"

// Block is one engine's interest in a block, and its reasons to keep that in RAM.
type Block struct {
	tenancy *Tenancy
	index   int
	source  *source
	entry   *entry

	// Guarded by Host.mu.
	home       prefetch.Home
	uploading  bool
	wantedSoon bool // it was read ahead
	cached     bool // it has been through RAM, and would have the cache keep it
}

func (b *Block) host() *Host { return b.tenancy.port.host }

// lock returns the host with its lock held.
func (b *Block) lock() *Host {
	h := b.host()
	h.mu.Lock()
	return h
}

// Len returns the block's size without rounding.
func (b *Block) Len() int64 { return b.source.files.Len() }

// Cost returns what the block would take of RAM.
func (b *Block) Cost() int64 {
	defer b.lock().mu.Unlock()
	b.entry.planned = b.source.cargo().room
	return b.entry.planned
}

// InRAM reports whether RAM has the block.
func (b *Block) InRAM() bool {
	h, e := b.lock(), b.entry
	defer h.mu.Unlock()
	return e.ram != nil && e.reading == nil || h.ram != nil && h.ram.Has(e.key)
}

// Rehome says where the engine's plan now wants the block.
func (b *Block) Rehome(home prefetch.Home) {
	h, e, keeps := b.lock(), b.entry, b.tenancy.port.keeps
	defer h.mu.Unlock()
	if livesInRAM(b) {
		if keeps[e]--; keeps[e] == 0 {
			delete(keeps, e)
		}
	}
	if b.home = home; livesInRAM(b) {
		keeps[e]++
		e.planned = b.source.cargo().room
	}
	h.tidy(e)
}

// ReadAhead gets the block into RAM for a fetch that will come, if there is room. It returns what that takes from files.
func (b *Block) ReadAhead() (read int64, ok bool) {
	h, e := b.lock(), b.entry
	defer h.mu.Unlock()
	if c := b.source.cargo(); e.ram == nil && h.mayHold(c, h.shares.ring) {
		if h.discardStale(e, c, false); !h.recover(e) && b.fill(c, h.ram.Take, b.tenancy.port.NewTurn(false)) {
			read = c.stored
		}
	}
	b.wantedSoon = e.ram != nil
	return read, b.wantedSoon
}

// Forgo undoes ReadAhead.
func (b *Block) Forgo() {
	h := b.lock()
	defer h.mu.Unlock()
	b.wantedSoon = false
	h.tidy(b.entry)
}

// uncache is called with Host.mu held.
func (b *Block) uncache() {
	b.cached = false
	if h := b.host(); h.ram != nil && !b.entry.any(func(other *Block) bool { return other.cached || other.wantedSoon }) {
		h.ram.Drop(b.entry.key)
	}
}
