package cudatest

import (
	"fmt"
	"strings"
	"testing"
)

// witness takes the failures that a script reports.
type witness struct {
	*testing.T
	failures string
}

func (w *witness) Errorf(format string, args ...any) { w.failures += fmt.Sprintf(format, args...) }

func TestADepartureFailsTheTest(t *testing.T) {
	for want, c := range map[string]struct {
		device    int
		calls     []Call
		remaining int
	}{
		"call 1 is cuDevicePrimaryCtxRetain on device 0, want cuCtxPushCurrent_v2": {0, []Call{Push, Retain}, 2},
		"want cuDevicePrimaryCtxRetain on device 1":                                {1, []Call{Retain}, 1},
		"after the script's end":                                                   {0, nil, 0},
		"2 call(s) never came":                                                     {0, []Call{Retain, Push, Pop}, 2},
	} {
		var w witness
		t.Run("", func(t *testing.T) {
			w.T = t
			s := New(&w)
			s.Expect(c.device, c.calls...)
			_, _ = s.Driver.Open(0) // the script's verdict is what counts
			if got := s.Remaining(); got != c.remaining {
				t.Errorf("%d calls remain, want %d", got, c.remaining)
			}
		})
		if !strings.Contains(w.failures, want) {
			t.Errorf("the script reported %q, want %q", w.failures, want)
		}
	}
}

func TestScriptsShareNothing(t *testing.T) {
	const illegalAddress = 700
	failing, sound := New(t), New(t)
	failing.Expect(0, Retain.Fails(illegalAddress))
	sound.Expect(0, Retain)
	if _, err := failing.Driver.Open(0); err == nil {
		t.Error("the scripted failure did not come")
	}
	if _, err := sound.Driver.Open(0); err != nil {
		t.Errorf("the other script's device: %v", err)
	}
}
