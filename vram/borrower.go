package vram

import (
	"errors"
	"os"
)

// Borrower maps the slabs that another process's [Pool] lends, read-only.
// It is not safe for concurrent use. The caller sees to it that no queued work
// uses an address that a call changes.
type Borrower struct {
	dev     Device
	sharing sharing
	slabs   map[uint64]*borrowed
	at      map[Ptr]*borrowed // by the address of a fixed block
}

type borrowed struct {
	handle Handle
	size   int64
	window window // once a floating block has been in it
	homes  map[Ptr]struct{}
}

// NewBorrower returns a borrower with nothing mapped.
func NewBorrower(dev Device) *Borrower {
	return &Borrower{dev: dev, sharing: dev.sharing(), slabs: map[uint64]*borrowed{}, at: map[Ptr]*borrowed{}}
}

// Has reports whether a slab has been adopted.
func (b *Borrower) Has(slab uint64) bool { return b.slabs[slab] != nil }

// Adopt takes in what [Pool.Lend] gave. The file stays the caller's.
func (b *Borrower) Adopt(loan Loan, f *os.File) error {
	handle, err := b.sharing.adopt(f, loan.Offset)
	if err == nil {
		b.slabs[loan.Slab] = &borrowed{handle: handle, size: loan.Size, homes: map[Ptr]struct{}{}}
	}
	return err
}

// Bind returns the address of a block that lies at where, in an adopted slab. It calls the driver only if the block has moved.
func (b *Borrower) Bind(block *Block, where Location) (_ Ptr, err error) {
	s := b.slabs[where.Slab]
	if s == nil || s.size != block.kind.slab || where.Offset < 0 || where.Offset > s.size-block.kind.slot {
		return 0, errors.New("the lender's memory does not match the block")
	}
	if block.kind.floating {
		err = s.window.open(b.dev, s.size, s.handle, b.sharing.mapReadOnly)
		return s.window.at + Ptr(where.Offset), err
	}
	if b.at[block.home] == s {
		return block.home, nil
	}
	if err := b.Unbind(block); err != nil {
		return 0, err
	}
	if err := b.sharing.mapReadOnly(block.home, s.size, s.handle); err != nil {
		return 0, err
	}
	b.at[block.home], s.homes[block.home] = s, struct{}{}
	return block.home, nil
}

// Unbind unmaps a fixed block's address.
func (b *Borrower) Unbind(block *Block) error {
	if block.kind.floating {
		return nil
	}
	return b.unmap(block.home)
}

func (b *Borrower) unmap(home Ptr) error {
	s := b.at[home]
	if s == nil {
		return nil
	}
	if err := b.sharing.Unmap(home, s.size); err != nil {
		return err
	}
	delete(s.homes, home)
	delete(b.at, home)
	return nil
}

// Return unmaps a slab everywhere and lets go of it. It can be tried again after an error.
func (b *Borrower) Return(slab uint64) error {
	s := b.slabs[slab]
	if s == nil {
		return nil
	}
	for home := range s.homes {
		if err := b.unmap(home); err != nil {
			return err
		}
	}
	if err := s.window.close(b.dev, s.size, b.sharing.Unmap); err != nil {
		return err
	}
	delete(b.slabs, slab)
	return b.sharing.abandon(s.handle)
}

// Close returns every slab.
func (b *Borrower) Close() (err error) {
	for slab := range b.slabs {
		err = errors.Join(err, b.Return(slab))
	}
	return err
}
