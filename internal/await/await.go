// Package await has the two waits that package context lacks.
package await

import "context"

// EndingWith returns a context that also ends when other does, with other's cause.
func EndingWith(ctx, other context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// Closed waits for ch to close, or returns the cause of ctx's end.
func Closed(ctx context.Context, ch <-chan struct{}) error {
	select {
	case <-ch:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
