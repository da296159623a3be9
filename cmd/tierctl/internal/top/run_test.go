package top

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gdamore/tcell/v3"
	"github.com/gdamore/tcell/v3/vt"

	"github.com/tierstore/tierstore/tiered"
)

// session is Run on an emulated terminal, with a server whose answers the test gives.
type session struct {
	t       *testing.T
	term    vt.MockTerm
	answers chan answer
	ended   chan error
}

func start(t *testing.T, first tiered.Status, colours tcell.OptColors) *session {
	t.Helper()
	s := &session{t, vt.NewMockTerm(vt.MockOptSize{X: 80, Y: 24}), make(chan answer), make(chan error, 1)}
	screen, err := tcell.NewTerminfoScreenFromTty(s.term, tcell.OptNegotiation(false), colours)
	if err == nil {
		err = screen.Init()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(screen.Fini)
	fetch := func(ctx context.Context) (tiered.Status, error) {
		select {
		case a := <-s.answers:
			return a.status, a.err
		case <-ctx.Done():
			return tiered.Status{}, ctx.Err()
		}
	}
	go func() {
		s.ended <- Run(t.Context(), screen, first, Options{Fetch: fetch, Interval: time.Second, ASCII: true})
	}()
	return s
}

func (s *session) expect(want string) {
	s.t.Helper()
	time.Sleep(time.Second) // tcell delays resizes and escape sequences
	synctest.Wait()
	var shown strings.Builder
	size := s.term.Backend().GetSize()
	for y := range size.Y {
		for x := range size.X {
			shown.WriteString(s.term.GetCell(vt.Coord{X: x, Y: y}).C)
		}
		shown.WriteByte('\n')
	}
	if !strings.Contains(shown.String(), want) {
		s.t.Fatalf("the screen lacks %q:\n%s", want, &shown)
	}
}

func TestKeysWorkWhileTheServerStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		status := busyStore()
		status.Models = manyModels()
		s := start(t, status, 8)
		for _, step := range [][2]string{
			{"k", "1-13 of 80"}, {"j", "2-14 of 80"}, {" ", "15-27 of 80"}, {"G", "68-80 of 80"},
			{"j", "68-80 of 80"}, {"b", "55-67 of 80"}, {"g", "1-13 of 80"}, {"p", "paused"}, {"p", "last 2.0s"},
		} {
			s.term.SendRaw([]byte(step[0]))
			s.expect(step[1])
		}
		s.term.SetSize(vt.Coord{X: 100, Y: 30})
		s.expect("1-19 of 80")
		s.term.SendRaw([]byte("q"))
		if err := <-s.ended; err != nil {
			t.Error(err)
		}
	})
}

func TestTheServerGoesAndComesBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := start(t, busyStore(), 8)
		s.answers <- answer{err: errors.New("connection refused")}
		s.expect("Trying again: connection refused")
		s.expect("llama")

		status := busyStore()
		status.Models = []tiered.ModelStatus{model("newcomer", 4, 0)}
		s.answers <- answer{status: status}
		s.expect("newcomer")
		s.expect("healthy")
	})
}

func TestColourIsLeftOutWithoutATrace(t *testing.T) {
	for colours, wantTiers := range map[tcell.OptColors]int{8: 3, 0: 1} {
		synctest.Test(t, func(t *testing.T) {
			s := start(t, busyStore(), colours)
			s.expect("# VRAM  + partly  o RAM  . disk")
			seen := map[string]bool{}
			for _, x := range []vt.Col{0, 18, 25} {
				style := s.term.GetCell(vt.Coord{X: x, Y: 23}).S
				seen[style.Fg().String()] = true
				if style.Attr() != vt.Plain {
					t.Errorf("with %d colours, the legend's column %d is not plain", colours, x)
				}
			}
			if len(seen) != wantTiers {
				t.Errorf("with %d colours, the tiers are drawn in %v", colours, seen)
			}
		})
	}
}
