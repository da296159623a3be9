// Package pins holds later releases to what earlier ones offered. A pin is a
// checked-in text file with one fact about a public interface on each line, so
// that a lost line is a break and a new line is an addition.
//
// Only tests import it. docs/contributing.md lists the pins.
package pins

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
)

// Check compares facts with the pin at path. With UPDATE_PINS=1 it rewrites the pin.
func Check(t testing.TB, path string, facts []string) {
	t.Helper()
	facts = slices.Compact(slices.Sorted(slices.Values(facts)))
	if os.Getenv("UPDATE_PINS") == "1" && !t.Failed() {
		if err := os.WriteFile(path, []byte(strings.Join(facts, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	pinned := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
	if err := compare(pinned, facts); err != nil {
		t.Errorf("%s: %v", path, err)
	}
}

func compare(pinned, facts []string) error {
	lost, gained := missing(pinned, facts, "-"), missing(facts, pinned, "+")
	switch {
	case lost != "":
		return fmt.Errorf("this breaks compatibility; restore the lines marked -, or see docs/contributing.md:%s%s", lost, gained)
	case gained != "":
		return fmt.Errorf("the interface has grown; update the pin with internal/pins/update.sh:%s", gained)
	}
	return nil
}

// missing lists the lines that are not in others, each after a mark.
func missing(lines, others []string, mark string) string {
	var list strings.Builder
	for _, line := range lines {
		if !slices.Contains(others, line) {
			fmt.Fprintf(&list, "\n%s %s", mark, line)
		}
	}
	return list.String()
}
