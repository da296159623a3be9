package tiered

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

// exportBatch is small enough that the server exports one batch while the client imports another.
const exportBatch = 32

// bind maps a lease's blocks where the server says they are. A block that has
// moved was evicted, so the server has heard that no work here uses its address.
func (l *link) bind(ctx context.Context, lease *Lease, ids []uint64, where []vram.Location) error {
	l.mapping.Lock()
	defer l.mapping.Unlock()
	if err := lease.model.ctx.Err(); err != nil { // its addresses are about to be freed
		return context.Cause(lease.model.ctx)
	}
	if err := l.adopt(ctx, ids, where); err != nil {
		return err
	}
	for group := range lease.each {
		if len(where) < len(group.blocks) {
			return errors.New("the server's answer lacks blocks")
		}
		for i, b := range group.blocks {
			at, err := l.borrower.Bind(b.memory, where[i])
			if err != nil {
				return err
			}
			b.address.Store(uintptr(at))
		}
		where = where[len(group.blocks):]
	}
	return nil
}

// adopt imports the slabs that are new to this process.
func (l *link) adopt(ctx context.Context, leases []uint64, where []vram.Location) error {
	var missing []uint64
	for _, at := range where {
		if !l.borrower.Has(at.Slab) {
			missing = append(missing, at.Slab)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	slices.Sort(missing)
	var adopting errgroup.Group
	adopting.SetLimit(1)
	for batch := range slices.Chunk(slices.Compact(missing), exportBatch) {
		var loans []vram.Loan
		files, err := l.conn.CallForFiles(ctx, wire.Export, wire.ExportParams{Leases: leases, Slabs: batch}, &loans)
		if err != nil {
			return errors.Join(l.explain(err), adopting.Wait())
		}
		adopting.Go(func() (err error) {
			defer control.CloseAll(files)
			for i := range min(len(loans), len(files)) {
				err = errors.Join(err, l.borrower.Adopt(loans[i], files[i]))
			}
			return err
		})
	}
	return adopting.Wait()
}

// giveBack is called with link.mapping held. The server asks only once, so it
// tries a few times. A slab that it fails to return stays until Close.
func (l *link) giveBack(slab uint64) bool {
	for range 3 {
		if l.borrower.Return(slab) == nil {
			return true
		}
	}
	return false
}
