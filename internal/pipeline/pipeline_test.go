package pipeline

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/tierstore/tierstore/stats"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// chunks is a source of so many chunks, which calls read for each.
type chunks struct {
	count int64
	read  func() error
}

func (c chunks) Len() int64               { return c.count * maxChunk }
func (c chunks) Read([]byte, int64) error { return c.read() }

// firstBytes wants one byte of each chunk.
func (c chunks) firstBytes() (targets []Target) {
	for i := range c.count {
		targets = append(targets, Target{Off: i * maxChunk, Len: 1, Host: make([]byte, 1)})
	}
	return targets
}

func TestDemandOvertakesAPrefetchUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, disk := New(nil, nil, stats.New(nil)), make(chan struct{})
		var moves sync.WaitGroup
		move := func(demand bool, src chunks) {
			moves.Go(func() {
				if _, err := p.Move(t.Context(), p.NewTurn(demand), src, src.firstBytes()...); err != nil {
					t.Error(err)
				}
			})
			synctest.Wait()
		}
		served := make(chan struct{}, 1)
		move(false, chunks{10 * readers, func() error { <-disk; return nil }})
		move(true, chunks{1, func() error { served <- struct{}{}; return nil }})
		if len(served) > 0 {
			t.Error("more chunks are being read than there are readers")
		}
		disk <- struct{}{}
		if synctest.Wait(); len(served) == 0 {
			t.Error("the demand did not get the first free reader")
		}
		close(disk)
		moves.Wait()
	})
}

func TestAFailedMoveGivesItsReadersBack(t *testing.T) {
	p, broken := New(nil, nil, stats.New(nil)), errors.New("bad sector")
	src := chunks{10 * readers, func() error { return broken }}
	if _, err := p.Move(t.Context(), p.NewTurn(true), src, src.firstBytes()...); !errors.Is(err, broken) {
		t.Errorf("Move = %v", err)
	}
	if p.reading.inside != 0 || len(p.reading.waiting) != 0 {
		t.Errorf("%d readers are taken and %d are waited for", p.reading.inside, len(p.reading.waiting))
	}
}

func TestStepsFollowThePaceOfTheLatestLargeRead(t *testing.T) {
	var p pace
	for _, c := range []struct {
		bytes              int64
		took               time.Duration
		ring, read, inRing int64
	}{
		{4 << 10, time.Microsecond, maxRing, maxRead, maxRing},
		{maxRead, time.Millisecond, maxRing, quickRead, quickRing},
		{4 << 10, time.Second, quickRing / 2, quickRead, quickRing / 2},
		{quickRead, 5 * time.Millisecond, maxRing, maxRead, maxRing},
	} {
		p.observe(c.bytes, c.took)
		if read, share := p.steps(rawChunk, c.ring); read != c.read || c.ring/share*rawChunk != c.inRing {
			t.Errorf("after %+v, reads have %d bytes, and a chunk counts for %d", c, read, share)
		}
	}
}
