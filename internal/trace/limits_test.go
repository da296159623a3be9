package trace

import (
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/growth"
)

// endless is a line that never ends.
type endless struct{}

func (endless) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestAnEndlessLineIsRefusedAtTheLimit(t *testing.T) {
	growth.Within(t, 3*maxLine, func() {
		if _, err := NewReader(endless{}).Read(); err == nil || !strings.Contains(err.Error(), "line 1: it is longer than the limit of 32 MiB") {
			t.Errorf("got %v", err)
		}
	})
}

func TestDeepNestingIsRefused(t *testing.T) {
	line := `{"note":` + strings.Repeat("[", 1<<20) + "\n"
	growth.Within(t, 8<<20, func() { wantFault(t, line, 1, "max depth") })
}
