package host

import (
	"context"
	"slices"

	"github.com/tierstore/tierstore/internal/await"
	"github.com/tierstore/tierstore/internal/pipeline"
	"github.com/tierstore/tierstore/vram"
)

// What stays on a device has no copy in RAM. So that it is read only once all
// the same, a further device takes it from one that has it, through staging.

// Residents is a model's blocks as one device has them.
type Residents interface {
	// Resident reports whether a block is there in full.
	Resident(block int) bool
	// Download queues a copy of a block's bytes from off on, or returns nil if it is not resident.
	Download(block int, dst []byte, off int64) *vram.Fence
}

// nearest returns where a staged fetch is to read: from another device, if need be
// once that has read it, and else from the files.
func (f *Fetch) nearest(ctx context.Context) (pipeline.Source, error) {
	if len(f.block.host().Ports) == 1 {
		return f.cargo.Source, nil
	}
	for {
		if peer := f.block.residentPeer(); peer != nil {
			f.Spared = true
			return fromPeer{f.block.source.files, peer}, nil
		}
		if f.landed != nil {
			return f.cargo.Source, nil
		}
		// Having become the reader, it looks once more: the last one may have just landed.
		if reader := f.lead(); reader != nil {
			reader.turn.Promote()
			if err := await.Closed(ctx, reader.landed); err != nil {
				return nil, err
			}
		}
	}
}

// lead makes f the one that reads the block from its files, or returns the one that is.
func (f *Fetch) lead() (other *Fetch) {
	defer f.block.lock().mu.Unlock()
	e := f.block.entry
	if other = e.staging; other == nil {
		e.staging, f.landed = f, make(chan struct{})
	}
	return other
}

// Landed says that the fetch's copies have ended, or that it has failed.
func (f *Fetch) Landed() {
	if f.landed != nil {
		defer f.block.lock().mu.Unlock()
		f.block.entry.staging = nil
		close(f.landed)
	}
}

func (b *Block) residentPeer() *Block {
	h := b.lock()
	peers := slices.Clone(b.entry.blocks)
	h.mu.Unlock()
	for _, peer := range peers {
		if t := peer.tenancy; t.port != b.tenancy.port && t.device.Resident(peer.index) {
			return peer
		}
	}
	return nil
}

// fromPeer reads a block from another device, and from the files what that no longer has.
type fromPeer struct {
	pipeline.Source
	peer *Block
}

func (s fromPeer) Read(dst []byte, off int64) error {
	// Not cancellable: dst is reused as soon as this returns.
	if end := s.peer.tenancy.device.Download(s.peer.index, dst, off); end != nil && end.Wait(context.Background()) == nil {
		return nil
	}
	return s.Source.Read(dst, off)
}
