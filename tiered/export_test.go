package tiered

import (
	"context"

	"github.com/tierstore/tierstore/vram"
)

// ConnectOn is Connect for a client that shares the test's device, and so its streams.
func ConnectOn(ctx context.Context, socket string, dev vram.Device) (*Store, error) {
	return connect(ctx, socket, func(vram.Info) (vram.Device, error) { return staysOpen{dev}, nil })
}

type staysOpen struct{ vram.Device }

func (staysOpen) Close() error { return nil }

// OwnRAM is what this store holds in its own process, even if it is connected.
func (s *Store) OwnRAM() int64 { return s.counters.RAM.Used() }

// Digest is what a client must show to attach the model.
func (m *Model) Digest() string { return m.identity() }
