package client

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
func (l *lease) bind(ctx context.Context, ids []uint64, where []vram.Location) error {
	c, p := l.consumer.client, l.placement
	c.mapping.Lock()
	defer c.mapping.Unlock()
	if p.ctx.Err() != nil { // its addresses are about to be freed
		return context.Cause(p.ctx)
	}
	if err := c.adopt(ctx, ids, where); err != nil {
		return err
	}
	for _, g := range l.groups {
		blocks := p.manifest.Groups[g].Blocks
		if len(where) < len(blocks) {
			return errors.New("the server's answer lacks blocks")
		}
		for i, b := range blocks {
			at, err := c.borrower.Bind(p.Blocks[b], where[i])
			if err != nil {
				return err
			}
			p.Bound(b, at)
		}
		where = where[len(blocks):]
	}
	return nil
}

// adopt imports the slabs that are new to this process.
func (c *Client) adopt(ctx context.Context, leases []uint64, where []vram.Location) error {
	var missing []uint64
	for _, at := range where {
		if !c.borrower.Has(at.Slab) {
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
		files, err := c.conn.CallForFiles(ctx, wire.Export, wire.ExportParams{Leases: leases, Slabs: batch}, &loans)
		if err != nil {
			return errors.Join(c.explain(err), adopting.Wait())
		}
		adopting.Go(func() (err error) {
			defer control.CloseAll(files)
			for i := range min(len(loans), len(files)) {
				err = errors.Join(err, c.borrower.Adopt(loans[i], files[i]))
			}
			return err
		})
	}
	return adopting.Wait()
}

// giveBack is called with Client.mapping held. The server asks only once, so it
// tries a few times. A slab that it fails to return stays until Close.
func (c *Client) giveBack(slab uint64) bool {
	for range 3 {
		if c.borrower.Return(slab) == nil {
			return true
		}
	}
	return false
}
