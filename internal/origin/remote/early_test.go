package remote

import (
	"io"
	"testing"
	"testing/synctest"

	"github.com/tierstore/tierstore/nvme"
)

func TestOnlyTheReadThatCompletesAFileWaitsForTheDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Model
		fl := &flight{early: m.newEarly(6), done: make(chan struct{})}
		_, _ = io.WriteString(fl.early.tee(io.Discard, 3), "def")
		_, _ = io.WriteString(fl.early.tee(io.Discard, 0), "abc")
		close(fl.early.whole)
		got := make([]byte, 4)
		if !fl.readEarly([]nvme.Span{{Dst: got, Off: 1, Run: 2, Stride: 3}}) || string(got) != "bcef" {
			t.Errorf("read %q", got)
		}

		f := &File{pieces: 2, flights: map[int]*flight{1: fl}}
		f.awaitLastCommits()
		f.seen = map[int]string{0: "there"}
		returned := make(chan bool, 1)
		go func() { f.awaitLastCommits(); returned <- true }()
		if synctest.Wait(); len(returned) > 0 {
			t.Error("the file's hash would go unchecked")
		}
		close(fl.done)
	})
}

func TestEarlyCopiesAreBounded(t *testing.T) {
	var m Model
	all := m.newEarly(maxEarlyBytes)
	if m.newEarly(1) != nil {
		t.Error("got a copy beyond the limit")
	}
	if m.dropEarly(all); m.newEarly(maxEarlyBytes) == nil {
		t.Error("the room did not come back")
	}
}
