package tiered

import (
	"context"
	"errors"

	"github.com/tierstore/tierstore/internal/engine"
	"github.com/tierstore/tierstore/vram"
)

// ConnectOn is ConnectTo for a client that shares the test's device, and so its streams.
func ConnectOn(ctx context.Context, socket, name string, dev vram.Device) (*Store, error) {
	return connect(ctx, socket, name, func(vram.Info) (vram.Device, error) { return staysOpen{dev}, nil })
}

type staysOpen struct{ vram.Device }

func (staysOpen) Close() error { return nil }

// OwnRAM is what this store holds in its own process, even if it is connected.
func (s *Store) OwnRAM() int64 { return s.host.Ports[0].Counters.RAM.Used() }

// Digest is what a client must show to attach the model.
func (m *Model) Digest() string { return m.model.Digest() }

// Audit recounts the ledgers of a store that may be in use.
func (s *Store) Audit() (err error) {
	for _, device := range s.on {
		err = errors.Join(err, device.(*engine.Engine).Audit())
	}
	return err
}
