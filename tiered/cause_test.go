package tiered_test

import (
	"context"
	"testing"

	"github.com/tierstore/tierstore/tiered"
)

func TestACancelledLoadGivesTheCause(t *testing.T) {
	r := newRig(t, evenLayers(t, 1, unit), tiered.Options{Device: "none"})
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errImpatient)
	wantError(t, errorOf(r.store.Load(ctx, r.path)), errImpatient)
}
