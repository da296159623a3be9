package control

import (
	"context"
	"encoding/binary"
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/growth"
)

func TestAFrameOverTheLimitIsRefusedUnread(t *testing.T) {
	c := bare(t, serve(t, Service{}), true)
	growth.Within(t, 1<<20, func() {
		_, err := c.Write(binary.BigEndian.AppendUint32(nil, 16<<20+1))
		noError(t, err)
		f, err := c.in.next()
		noError(t, err)
		wantError(t, Codes{}.decode(f.Error), ErrLimit, "the most is 16777216")
	})
}

func TestDeepNestingIsRefused(t *testing.T) {
	r := reader{src: &trickle{framed(`{"body":` + strings.Repeat("[", 1<<20)), 1 << 20}, limit: 1 << 24}
	growth.Within(t, 16<<20, func() {
		_, err := r.next()
		wantError(t, err, ErrMalformed, "max depth")
	})
}

func TestCallsInFlightShareALimitOnBytes(t *testing.T) {
	begun, done, body := make(chan struct{}), make(chan error), strings.Repeat("x", 600)
	path := serve(t, Service{Limits: Limits{InFlight: 1000}, Methods: map[string]Method{"wait": waiter(begun, nil)}})
	c := connect(t, path, Dialer{})
	ctx, cancel := context.WithCancel(t.Context())
	go func() { done <- c.Call(ctx, "wait", body, nil) }()
	<-begun
	wantError(t, c.Call(t.Context(), "echo", body, nil), ErrLimit, "over 1000 bytes")
	echo(t, c, "a small call still fits")
	cancel()
	noError(t, <-done)
	for range 3 {
		echo(t, c, body)
	}
}

// BenchmarkGrowth measures a call whose body, a list of names, comes back as the answer.
func BenchmarkGrowth(b *testing.B) {
	same := Handle(func(_ context.Context, _ *Session, names []string) ([]string, error) { return names, nil })
	c := connect(b, serve(b, Service{Methods: map[string]Method{"same": same}}), Dialer{})
	growth.Tenfold(b, 25_000, func(n int) func() {
		names := slices.Repeat([]string{"model.layers.60.mlp.experts.255.weight"}, n)
		return func() { noError(b, c.Call(b.Context(), "same", names, new([]string))) }
	})
}
