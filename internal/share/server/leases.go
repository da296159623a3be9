package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/vram"
)

// held is a lease that the client has been told of.
type held struct {
	*engine.Lease
	consumer int
}

// acquire returns once the copies have ended, so that no event has to cross processes.
func (b *borrower) acquire(ctx context.Context, use wire.Use) (granted wire.Granted, err error) {
	c, p, err := b.resolve(ctx, use)
	if err != nil {
		return granted, err
	}
	lease := c.TryAcquire(p, use.Groups)
	if lease == nil {
		if lease, err = c.Acquire(ctx, p, use.Groups); err != nil {
			return granted, err
		}
		err = c.Sync(ctx)
	}
	if l := lease.(*engine.Lease); err == nil {
		granted.Blocks = l.Locate()
		granted.Uploaded, granted.Read = l.Moved()
		granted.Keep, err = b.hold(ctx, use, l)
	}
	if err != nil {
		return wire.Granted{}, errors.Join(err, lease.Release())
	}
	return granted, nil
}

func (b *borrower) resolve(ctx context.Context, use wire.Use) (*engine.Consumer, *engine.Placement, error) {
	if len(slices.Compact(slices.Sorted(slices.Values(use.Groups)))) < len(use.Groups) {
		return nil, nil, fmt.Errorf("%w: a group is named twice", errs.ErrArgument)
	}
	m, p, err := b.model(use.Model)
	if err != nil {
		return nil, nil, err
	}
	for _, i := range use.Groups {
		if i < 0 || i >= len(m.Groups) {
			return nil, nil, fmt.Errorf("%w: %s has no group %d", errs.ErrArgument, errs.Quote(m.Name), i)
		}
	}
	c, err := b.consumer(use.Consumer)
	if err == nil {
		b.server.noteUse(ctx, m)
	}
	return c, p, cmp.Or(err, context.Cause(ctx))
}

// hold enters a lease under the client's number. If the client may keep it past its use, each group has a number of its own.
func (b *borrower) hold(ctx context.Context, use wire.Use, l *engine.Lease) (keep bool, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	c := b.consumers[use.Consumer]
	if ctx.Err() != nil { // its release may have come and gone
		return false, context.Cause(ctx)
	}
	if b.ended || c == nil {
		return false, errs.ErrConsumerClosed
	}
	for i := range uint64(max(len(use.Groups), 1)) {
		if b.leases[use.Lease+i].Lease != nil {
			return false, fmt.Errorf("%w: lease %d is in use", errs.ErrArgument, use.Lease+i)
		}
	}
	leases := l.Keep()
	if keep = leases != nil; !keep {
		leases = []*engine.Lease{l}
	}
	for i, part := range leases {
		b.leases[use.Lease+uint64(i)] = held{part, use.Consumer}
	}
	c.held += len(leases)
	return keep, nil
}

func (b *borrower) release(ids []uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range ids {
		l, ok := b.leases[id]
		if !ok {
			continue
		}
		delete(b.leases, id)
		if err := l.Release(); err != nil {
			b.server.Logger.Warn("releasing for a client", "client", b.name, "error", err)
		}
		b.consumers[l.consumer].held--
		b.tidyConsumer(l.consumer)
	}
}

func (b *borrower) hint(ctx context.Context, use wire.Use) (any, error) {
	c, p, err := b.resolve(ctx, use)
	if err != nil {
		return nil, err
	}
	return nil, c.Hint(ctx, p, use.Groups)
}

func (b *borrower) export(_ context.Context, p wire.ExportParams) (_ control.WithFiles, err error) {
	b.mu.Lock() // keeps the leases from ending
	defer b.mu.Unlock()
	if len(p.Slabs) > control.MaxFiles || slices.ContainsFunc(p.Leases, func(id uint64) bool { return b.leases[id].Lease == nil }) {
		return control.WithFiles{}, fmt.Errorf("%w: no such lease, or too many slabs", errs.ErrArgument)
	}
	wanted := map[uint64]bool{}
	for _, slab := range p.Slabs {
		wanted[slab] = true
	}
	var loans []vram.Loan
	var files []*os.File
	for _, id := range p.Leases {
		if err := b.leases[id].Lend(wanted, func(loan vram.Loan, file *os.File) {
			if loans, files = append(loans, loan), append(files, file); b.slabs[loan.Slab] > 0 {
				b.engine.Returned(loan.Slab) // it counts once
			}
			b.slabs[loan.Slab] = loan.Size
		}); err != nil {
			control.CloseAll(files)
			return control.WithFiles{}, fmt.Errorf("exporting memory: %w", err)
		}
	}
	return control.WithFiles{Result: loans, Files: files}, nil
}
