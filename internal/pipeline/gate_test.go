package pipeline

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
)

// wantAdmitted checks which of the tickets have been let in.
func wantAdmitted(t *testing.T, tickets []*ticket, want ...int) {
	t.Helper()
	var got []int
	for i, ticket := range tickets {
		select {
		case <-ticket.admitted:
			got = append(got, i)
		default:
		}
	}
	if !slices.Equal(got, want) {
		t.Fatalf("admitted %v, want %v", got, want)
	}
}

func TestGateServesDemandFirstAndThenByAge(t *testing.T) {
	var p Pipeline
	g, oldest := &gate{capacity: 1}, p.NewTurn(false)
	tickets := []*ticket{g.join(p.NewTurn(false), 1), g.join(p.NewTurn(false), 1), g.join(oldest, 1), g.join(p.NewTurn(true), 1)}
	wantAdmitted(t, tickets, 0)
	tickets[0].leave()
	wantAdmitted(t, tickets, 0, 3)
	tickets[3].leave()
	wantAdmitted(t, tickets, 0, 2, 3)
	tickets[2].leave()
	wantAdmitted(t, tickets, 0, 1, 2, 3)
}

func TestGateWeighsTickets(t *testing.T) {
	var p Pipeline
	g := &gate{capacity: 4}
	tickets := []*ticket{g.join(p.NewTurn(false), 3), g.join(p.NewTurn(false), 9), g.join(p.NewTurn(false), 1)}
	wantAdmitted(t, tickets, 0) // the light one would fit, but does not jump the line
	tickets[0].leave()
	wantAdmitted(t, tickets, 0, 1) // what exceeds the capacity goes alone
}

func TestFreeDemandPassesAtOnceAndHoldsPrefetchBack(t *testing.T) {
	var p Pipeline
	g := &gate{capacity: 1, demandFree: true}
	tickets := []*ticket{g.join(p.NewTurn(false), 1), g.join(p.NewTurn(false), 1), g.join(p.NewTurn(true), 1)}
	tickets[0].leave()
	wantAdmitted(t, tickets, 0, 2)
	tickets[2].leave()
	wantAdmitted(t, tickets, 0, 1, 2)
}

func TestPromotionMovesAWaiterUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pipeline
		g := &gate{capacity: 1}
		tickets := []*ticket{g.join(p.NewTurn(false), 1), g.join(p.NewTurn(false), 1), g.join(p.NewTurn(false), 1)}
		outcome := make(chan error)
		go func() { outcome <- tickets[2].wait(t.Context()) }()
		tickets[2].turn.Promote()
		tickets[2].turn.Promote()
		synctest.Wait()
		tickets[0].leave()
		wantAdmitted(t, tickets, 0, 2)
		if err := <-outcome; err != nil {
			t.Error(err)
		}
	})
}

func TestAWaiterThatGivesUpBlocksNobody(t *testing.T) {
	var p Pipeline
	g := &gate{capacity: 2}
	tickets := []*ticket{g.join(p.NewTurn(true), 1), g.join(p.NewTurn(true), 2), g.join(p.NewTurn(true), 1)}
	ctx, cancel := context.WithCancelCause(t.Context())
	cause := errors.New("not wanted")
	cancel(cause)
	if err := tickets[1].wait(ctx); !errors.Is(err, cause) {
		t.Errorf("wait = %v", err)
	}
	tickets[1].leave()
	wantAdmitted(t, tickets, 0, 2)
}
