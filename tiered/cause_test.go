package tiered_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/tierstore/tierstore/tiered"
)

func TestACancelledLoadGivesTheCause(t *testing.T) {
	r := newRig(t, evenLayers(t, 1, unit), tiered.Options{Device: "none"})
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errImpatient)
	wantError(t, errorOf(r.store.Load(ctx, r.path)), errImpatient)
}

func TestACallThatAClientsCloseEndsIsNotCancelled(t *testing.T) {
	server := newServed(t, evenLayers(t, 1, unit), tiered.Options{Device: "none", Pack: true, CacheDir: t.TempDir()})
	client := server.client(gaussian(t, 2, 2<<20))
	packed := make(chan error)
	go func() { packed <- client.model.Pack(t.Context(), nil) }()
	time.Sleep(time.Millisecond) // so that the call is likely under way
	noError(t, client.store.Close())
	if err := <-packed; err != nil && !errors.Is(err, tiered.ErrDisconnected) {
		wantError(t, err, tiered.ErrClosed)
	}
}
