package pins

import (
	"fmt"
	"strings"
	"testing"
)

func TestCompareTellsBreaksFromAdditions(t *testing.T) {
	for facts, want := range map[string]string{
		"a b":   "<nil>",
		"a":     "breaks compatibility",
		"a c":   ":\n- b\n+ c",
		"a c d": "breaks compatibility",
		"a b c": "update the pin with internal/pins/update.sh:\n+ c",
	} {
		if got := fmt.Sprint(compare([]string{"a", "b"}, strings.Fields(facts))); !strings.Contains(got, want) {
			t.Errorf("from a b to %s: got %q, want %q in it", facts, got, want)
		}
	}
}

// facts are the lines of a pin.
type facts []string

func (f *facts) addf(format string, args ...any) { *f = append(*f, fmt.Sprintf(format, args...)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
