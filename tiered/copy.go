package tiered

import (
	"context"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/host"
	"github.com/tierstore/tierstore/vram"
)

// Target is the caller's memory for one part: Host, or else Size bytes at Device.
// Either way it must be exactly as large as the part, which catches a wrong shape or dtype.
type Target struct {
	Part
	Host   []byte
	Device vram.Ptr
	Size   int64
}

// Copy fills the caller's memory from the model's files, for an engine that owns
// its weights. It keeps nothing in the store, and takes only staging memory.
// Device memory is written after the work queued on the consumer's stream so far.
//
// When Copy returns, even with an error, nothing touches the targets any more.
// Many targets in one call go faster than one a call.
func (c *Consumer) Copy(ctx context.Context, m *Model, targets ...Target) error {
	if _, _, err := c.resolve(m, nil, nil); err != nil {
		return err
	}
	parts := host.NewCopy(m.model.Manifest)
	for _, t := range targets {
		if err := parts.Add(t.internal(), t.Host, t.Device, t.Size); err != nil {
			return err
		}
	}
	ctx, done, err := m.model.Begin(ctx)
	if err != nil {
		return err
	}
	defer done()
	stream, leave, err := c.consumer.Stream()
	if err != nil {
		return err
	}
	defer leave()
	return c.port.Copy(ctx, parts, func() error { return backend.Await(ctx, stream) })
}
