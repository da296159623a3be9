package tiered_test

import (
	"sync/atomic"
	"testing"

	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func TestARecalledSlabComesBackAfterAFault(t *testing.T) {
	var armed atomic.Bool
	dev := newSim(t, vram.SimOptions{Fault: func(call string) error {
		if call == "Unreserve" && armed.Swap(false) {
			return errInjected
		}
		return nil
	}})
	f := evenLayers(t, 1, unit)
	experts := writeFixture(t, 2, u8("layers.0.experts.0.weight", unit))
	server := newServed(t, f, tiered.Options{Backend: dev, VRAM: unit})
	server.client(experts).pass()
	armed.Store(true)
	server.pass() // needs a slab of another kind
	if armed.Load() {
		t.Error("no call failed")
	}
}
