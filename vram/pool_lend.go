package vram

import (
	"errors"
	"os"
	"time"
)

// ErrStillLent is returned when memory cannot go back to the driver, since another process does not unmap it.
var ErrStillLent = errors.New("another process still maps the memory; see which with `tierctl ls`, and resume or end it")

// recallPatience is how long a borrower that has stopped can hold up whoever needs its memory.
const recallPatience = 2 * time.Second

// Location is where a block lies in its pool.
type Location struct {
	Slab   uint64 `json:"slab"`
	Offset int64  `json:"offset,omitempty"`
}

// Loan goes with the descriptor of a lent slab.
type Loan struct {
	Slab   uint64 `json:"slab"`
	Size   int64  `json:"size"`
	Offset int64  `json:"offset,omitempty"` // in the descriptor's file, for host memory
}

// OnRecall says whom to tell that a lent slab is wanted back, and must come before
// the first Lend. The pool calls recall with its lock held.
func (p *Pool) OnRecall(recall func(slab uint64)) { p.recall = recall }

// Locate returns where a bound block is.
func (p *Pool) Locate(b *Block) Location {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Location{b.slot.slab.id, b.slot.offset}
}

// Lend exports the slab of a bound block. Until the matching Returned, the slab
// can take other blocks of its kind, but the driver's memory stays on the budget.
func (p *Pool) Lend(b *Block) (Loan, *os.File, error) {
	p.mu.Lock()
	s := b.slot.slab
	p.mu.Unlock()
	f, offset, err := p.dev.sharing().export(s.handle)
	if err != nil {
		return Loan{}, nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	s.lent++
	p.lent[s.id] = s
	return Loan{s.id, s.kind.slab, offset}, f, nil
}

// Returned undoes one Lend, and reports whether the slab now waits for a Reap.
func (p *Pool) Returned(slab uint64) (reap bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.lent[slab]
	if s.lent--; s.lent > 0 {
		return false
	}
	delete(p.lent, slab)
	_, reap = p.doomed[s]
	p.signalShrunk()
	return reap
}
