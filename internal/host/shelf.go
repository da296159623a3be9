package host

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/ramcache"
	"github.com/tierstore/tierstore/vram"
)

// fillers is how many pieces get their memory at once. Each also reads in parallel.
const fillers = 12

// Shelf is RAM that a schedule or a table holds for life: pieces in pinned memory, which no plan may count on.
// It is not safe for concurrent use.
type Shelf struct {
	port    *Port
	yields  bool
	slots   []*slot
	kept    []*slot
	entries []*ramcache.Entry
}

// slot is the one place in RAM of a piece.
type slot struct {
	id      pieceID
	key     ramcache.Key
	cost    int64
	filling chan struct{} // held by whoever looks for the entry, and fills it if need be

	// Guarded by Host.mu.
	shelves, keepers, firm int
}

// reserved is what shelves keep.
type reserved struct{ all, firm int64 }

// NewShelf returns an empty shelf. One that yields does not stand in the way of a smaller budget.
func (p *Port) NewShelf(yields bool) *Shelf { return &Shelf{port: p, yields: yields} }

// staging returns what shelves must leave of a budget.
func staging(budget int64) int64 { return pipeline.RingFor(0, budget) }

// Room returns what the shelf could keep. Of the given pieces, those that another keeps cost nothing.
func (s *Shelf) Room(pieces []*Piece) int64 {
	h := s.port.host
	if !h.caches {
		return 0
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	room := h.budget.Budget() - staging(h.budget.Budget()) - h.reserved.all
	for _, p := range pieces {
		if slot := h.slots[p.id]; slot != nil && slot.keepers > 0 {
			room += slot.cost
		}
	}
	for _, other := range h.Ports {
		if s.yields && other != s.port {
			room -= other.claims.Kept + other.claims.ReadAhead
		}
	}
	return max(room, 0)
}

// slotOf is called with Host.mu held.
func (s *Shelf) slotOf(p *Piece) *slot {
	h := s.port.host
	found := h.slots[p.id]
	if found == nil {
		h.lastKey++
		found = &slot{id: p.id, key: h.lastKey, cost: ramcache.Cost(p.Len()), filling: make(chan struct{}, 1)}
		h.slots[p.id] = found
	}
	found.shelves++
	s.slots = append(s.slots, found)
	return found
}

// Keep reads the pieces into pinned memory, which stays where it is until Close.
func (s *Shelf) Keep(ctx context.Context, pieces []*Piece) ([][]byte, error) {
	if len(pieces) == 0 {
		return nil, nil
	}
	slots, err := s.reserve(pieces)
	if err != nil {
		return nil, err
	}
	for _, p := range s.port.host.Ports {
		p.follow()
	}
	memory, entries := make([][]byte, len(pieces)), make([]*ramcache.Entry, len(pieces))
	filling, ctx := errgroup.WithContext(ctx)
	filling.SetLimit(fillers)
	for i, p := range pieces {
		filling.Go(func() (err error) {
			if entries[i], err = s.port.host.obtain(ctx, slots[i], p, true); err == nil {
				memory[i], err = pinned(entries[i])
			}
			return err
		})
	}
	err = filling.Wait()
	s.entries = append(s.entries, entries...)
	return memory, err
}

func (s *Shelf) reserve(pieces []*Piece) (slots []*slot, _ error) {
	h := s.port.host
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, p := range pieces {
		slots = append(slots, s.slotOf(p))
		s.count(slots[len(slots)-1], 1)
	}
	s.kept = append(s.kept, slots...)
	if budget := h.budget.Budget(); !h.caches || h.reserved.all+staging(budget) > budget { // Close undoes the counts
		return nil, errs.TooLarge("what is to stay in RAM", "RAM", budget, LeastRAM(h.reserved.all), "close another schedule")
	}
	h.divide()
	return slots, nil
}

// LeastRAM returns the least budget under which shelves can keep so many bytes.
func LeastRAM(kept int64) int64 {
	budget := kept
	for budget < kept+staging(budget) {
		budget = kept + staging(budget)
	}
	return budget
}

// count is called with Host.mu held.
func (s *Shelf) count(slot *slot, change int) {
	h := s.port.host
	crossed := func(n *int) int64 {
		if *n += change; *n == max(change, 0) {
			return int64(change) * slot.cost
		}
		return 0
	}
	bytes := crossed(&slot.keepers)
	h.reserved.all += bytes
	h.budget.Leased.Add(bytes)
	if !s.yields {
		h.reserved.firm += crossed(&slot.firm)
	}
}

// obtain returns a reference to the slot's entry, filled. Only room that was reserved is waited for:
// any other may never come, and staging would queue behind it.
func (h *Host) obtain(ctx context.Context, slot *slot, p *Piece, reserved bool) (*ramcache.Entry, error) {
	select {
	case slot.filling <- struct{}{}:
		defer func() { <-slot.filling }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if ram := h.ram.Get(slot.key); ram != nil {
		return ram, nil
	}
	for {
		if ram := h.ram.Take(slot.key, p.Len()); ram != nil {
			return ram, p.fill(ctx, ram)
		}
		if !reserved {
			return nil, errs.ErrBusy
		}
		// The plans have made way, but copies in flight may still hold the room.
		room, err := h.ram.Scratch(ctx, p.Len())
		if err != nil && ctx.Err() == nil {
			return nil, fmt.Errorf("%w: the RAM budget has shrunk meanwhile: %w", errs.ErrBusy, err)
		} else if err != nil {
			return nil, err
		}
		room.Release()
	}
}

func pinned(ram *ramcache.Entry) ([]byte, error) {
	mem, err := ram.Bytes()
	if err == nil && !ram.Pinned() {
		err = fmt.Errorf("%w: %s of RAM could not be pinned for the device to read; lower the RAM budget, or use leases", vram.ErrOutOfMemory, size.Format(int64(len(mem))))
	}
	return mem, err
}

// Scratch returns a little pinned memory that the device and the host can both use until Close.
func (s *Shelf) Scratch(ctx context.Context, bytes int64) ([]byte, error) {
	h := s.port.host
	if h.ram == nil {
		return make([]byte, bytes), nil
	}
	h.mu.Lock()
	own := &slot{cost: ramcache.Cost(bytes)}
	s.count(own, 1)
	s.kept = append(s.kept, own)
	budget, kept := h.budget.Budget(), h.reserved.all
	if h.mu.Unlock(); kept+pipeline.ChunkFor(budget) > budget {
		return nil, errs.TooLarge("what is to stay in RAM", "RAM", budget, LeastRAM(kept), "close another schedule")
	}
	ram, err := h.ram.Scratch(ctx, bytes)
	if err != nil {
		return nil, err
	}
	s.entries = append(s.entries, ram)
	return pinned(ram)
}

// Park leaves as many of the pieces to the cache as that has room for.
func (s *Shelf) Park(ctx context.Context, pieces []*Piece) error {
	h := s.port.host
	filling, ctx := errgroup.WithContext(ctx)
	filling.SetLimit(fillers)
	h.mu.Lock()
	room := h.shares.cache
	h.mu.Unlock()
	for _, p := range pieces {
		if room -= ramcache.Cost(p.Len()); room < 0 || !h.caches {
			break
		}
		h.mu.Lock()
		slot := h.slots[p.id]
		if slot == nil || !slices.Contains(s.slots, slot) {
			slot = s.slotOf(p)
		}
		h.mu.Unlock()
		filling.Go(func() error {
			ram, err := h.obtain(ctx, slot, p, false)
			if ram != nil {
				ram.Keep()
				ram.Release()
			}
			if errors.Is(err, errs.ErrBusy) { // it stays on disk
				return nil
			}
			return err
		})
	}
	return filling.Wait()
}

// Uncache undoes Park, but for what others have too.
func (s *Shelf) Uncache() {
	h := s.port.host
	h.mu.Lock()
	for _, slot := range s.slots {
		if slot.shelves == 1 && slot.keepers == 0 {
			h.ram.Drop(slot.key)
		}
	}
	h.mu.Unlock()
	s.port.Trim()
}

// cached returns a reference to a piece's entry, or nil.
func (h *Host) cached(id pieceID) *ramcache.Entry {
	h.mu.Lock()
	defer h.mu.Unlock()
	if slot := h.slots[id]; slot != nil {
		return h.ram.Get(slot.key)
	}
	return nil
}

// Close is for when the device reads none of the memory any more. It can be called again.
func (s *Shelf) Close() {
	h := s.port.host
	for _, ram := range s.entries {
		if ram != nil {
			ram.Release()
		}
	}
	h.mu.Lock()
	for _, slot := range s.kept {
		s.count(slot, -1)
	}
	for _, slot := range s.slots {
		if slot.shelves--; slot.shelves == 0 {
			delete(h.slots, slot.id)
			h.ram.Drop(slot.key)
		}
	}
	h.divide()
	h.mu.Unlock()
	s.slots, s.kept, s.entries = nil, nil, nil
	s.port.Trim()
}

// Overdrawn reports whether shelves keep more than the budget now allows.
func (p *Port) Overdrawn() bool {
	h := p.host
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.reserved.all > 0 && h.reserved.all+pipeline.ChunkFor(h.budget.Budget()) > h.budget.Budget()
}

// checkBudget refuses one that would leave staging to wait for ever on shelves that do not yield. It is called with h.mu held.
func (h *Host) checkBudget(budget int64) error {
	if firm := h.reserved.firm; firm > 0 && firm+pipeline.ChunkFor(budget) > budget {
		return fmt.Errorf("%s of RAM is %w by schedules or expert tables; close them, or give at least %s",
			size.Format(firm), errs.ErrLeased, size.FormatUp(LeastRAM(firm)))
	}
	return nil
}
