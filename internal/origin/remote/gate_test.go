package remote

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
)

func TestGateAdmitsDemandFirstAndThenTheOldest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g gate
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		started, finish := make(chan int64, 2*maxRequests), make(chan struct{})
		defer close(finish)
		ask := func(number int64) *turn {
			turn := &turn{number: number}
			go func() {
				_ = g.pass(ctx, turn, func() error { started <- number; <-finish; return nil })
			}()
			synctest.Wait()
			return turn
		}
		for range maxRequests {
			ask(0)
			<-started
		}
		ask(2)
		ask(1)
		g.promote(ask(3))
		order := []int64{<-started} // though the gate is full
		finish <- struct{}{}        // which only makes up for that one
		for range 2 {
			if synctest.Wait(); len(started) > 0 {
				t.Fatal("too many requests are in flight")
			}
			finish <- struct{}{}
			order = append(order, <-started)
		}
		if want := []int64{3, 1, 2}; !slices.Equal(order, want) {
			t.Errorf("order = %v, want %v", order, want)
		}
	})
}
