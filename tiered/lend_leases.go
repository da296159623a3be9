package tiered

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

// acquire returns once the copies have ended, so that no event has to cross processes.
func (b *borrower) acquire(ctx context.Context, p wire.Use) (wire.Granted, error) {
	c, m, names, err := b.resolve(p)
	if err != nil {
		return wire.Granted{}, err
	}
	m.noteUse(ctx)
	l := c.TryAcquire(m, names...)
	if l == nil {
		if l, err = c.Acquire(ctx, m, names...); err != nil {
			return wire.Granted{}, err
		}
		err = c.Sync(ctx)
	}
	if err == nil && len(l.groups) != len(names) {
		err = fmt.Errorf("%w: a group is named twice", ErrArgument)
	}
	var granted wire.Granted
	if err == nil {
		for g := range l.each {
			for _, memory := range g.memory {
				granted.Blocks = append(granted.Blocks, b.store.pool.Locate(memory))
			}
		}
		granted.Uploaded, granted.Read = l.Moved()
		granted.Keep, err = b.hold(ctx, p.Lease, l)
	}
	if err != nil {
		return wire.Granted{}, errors.Join(err, l.Release())
	}
	return granted, nil
}

func (b *borrower) resolve(p wire.Use) (c *Consumer, m *Model, names []string, err error) {
	if m, err = b.model(p.Model); err != nil {
		return nil, nil, nil, err
	}
	for _, i := range p.Groups {
		if i < 0 || i >= len(m.groups) {
			return nil, nil, nil, fmt.Errorf("%w: %s has no group %d", ErrArgument, quote(m.name), i)
		}
		names = append(names, m.groups[i].Name)
	}
	c, err = b.consumer(p.Consumer)
	return c, m, names, err
}

// hold enters a lease under the client's number. If the client may keep it past
// its use, each group becomes a lease of its own, so that each can end alone.
func (b *borrower) hold(ctx context.Context, id uint64, l *Lease) (keep bool, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	c := b.consumers[l.consumer.client.consumer]
	if ctx.Err() != nil { // its release may have come and gone
		return false, context.Cause(ctx)
	}
	if b.ended || c == nil {
		return false, errConsumerClosed
	}
	for i := range uint64(max(len(l.groups), 1)) {
		if b.leases[id+i] != nil {
			return false, fmt.Errorf("%w: lease %d is in use", ErrArgument, id+i)
		}
	}
	s, leases := b.store, []*Lease{l}
	s.mu.Lock()
	defer s.mu.Unlock()
	if keep = s.policy.Roomy() && len(s.waiters) == 0 && !s.closed && len(l.groups) > 0; keep {
		s.keptOut, leases = true, l.split()
	}
	for i, part := range leases {
		b.leases[id+uint64(i)] = part
	}
	c.held += len(leases)
	return keep, nil
}

// split replaces the lease by one for each group. It is called with Store.mu held.
func (l *Lease) split() []*Lease {
	l.consumer.store.trace.released(l) // as a replay should see it: the room is there for the asking
	l.unlist()
	parts := make([]*Lease, len(l.groups))
	for i := range parts {
		parts[i] = &Lease{consumer: l.consumer, model: l.model, groups: l.groups[i : i+1]}
		parts[i].list()
	}
	return parts
}

func (b *borrower) release(ids []uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, id := range ids {
		l := b.leases[id]
		if l == nil {
			continue
		}
		delete(b.leases, id)
		if err := l.Release(); err != nil {
			b.store.opts.Logger.Warn("releasing for a client", "client", b.name, "error", err)
		}
		b.consumers[l.consumer.client.consumer].held--
		b.tidyConsumer(l.consumer.client.consumer)
	}
}

func (b *borrower) hint(ctx context.Context, p wire.Use) (any, error) {
	c, m, names, err := b.resolve(p)
	if err != nil {
		return nil, err
	}
	m.noteUse(ctx)
	return nil, c.Prefetch(ctx, m, names...)
}

func (b *borrower) export(_ context.Context, p wire.ExportParams) (_ control.WithFiles, err error) {
	b.mu.Lock() // keeps the lease from ending
	defer b.mu.Unlock()
	all := new(Lease)
	for _, id := range p.Leases {
		if b.leases[id] == nil || len(p.Slabs) > control.MaxFiles {
			return control.WithFiles{}, fmt.Errorf("%w: no such lease, or too many slabs", ErrArgument)
		}
		all.groups = append(all.groups, b.leases[id].groups...)
	}
	pool, wanted := b.store.pool, map[uint64]bool{}
	for _, slab := range p.Slabs {
		wanted[slab] = true
	}
	var loans []vram.Loan
	var files []*os.File
	for g := range all.each {
		for _, memory := range g.memory {
			slab := pool.Locate(memory).Slab
			if !wanted[slab] {
				continue
			}
			delete(wanted, slab)
			loan, file, err := pool.Lend(memory)
			if err != nil {
				control.CloseAll(files)
				return control.WithFiles{}, fmt.Errorf("exporting memory: %w", err)
			}
			if loans, files = append(loans, loan), append(files, file); b.slabs[slab] > 0 {
				pool.Returned(slab) // it counts once
			}
			b.slabs[slab] = loan.Size
		}
	}
	return control.WithFiles{Result: loans, Files: files}, nil
}
