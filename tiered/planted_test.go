package tiered_test

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

var plant = flag.Bool("plant", false, "run TestPlantedFaults, which compiles the store several times")

// TestPlantedFaults shows that TestModel can fail.
func TestPlantedFaults(t *testing.T) {
	if !*plant {
		t.Skip("it takes minutes; ask for it with -plant")
	}
	for name, c := range map[string]struct{ file, right, wrong, symptom string }{
		"memory is reused before the release event": {
			"../internal/engine/lease.go", "e.pool.Used(end, g.memory...)", "_ = g", "wrong bytes|illegal address",
		},
		"a stream does not wait for its copies": {
			"../internal/engine/acquire.go", "range ends {", "range ends[:0] {", "wrong bytes",
		},
		"a staging chunk is reused while it is copied": {
			"../internal/pipeline/staging.go", "p.after(c.busyUntil,", "p.after(nil,", "wrong bytes|illegal address",
		},
		"blocks of one size share their entry in RAM": {
			"../internal/host/model.go", "content: manifest.Content(b.Extents)", "content: catalog.Content{byte(b.Extents.Bytes()), byte(b.Extents.Bytes() >> 8), byte(b.Extents.Bytes() >> 16)}", "wrong bytes",
		},
		"a schedule reuses a slot early": {
			"../prefetch/schedule_lay.go", "r.done = i + 1", "r.done = i", "wrong bytes",
		},
		"a table gives an expert the slot that it has lost": {
			"../prefetch/slots.go", "*s.link(place, int(e)), s.places[place].expert = Nowhere, Nowhere", "s.places[place].expert = Nowhere", "of an expert table",
		},
		"a failed acquire keeps its room": {
			"../internal/engine/acquire.go", "\t\te.revoke(l)\n", "\t\tl.unlist()\n", "the ledger has",
		},
	} {
		t.Run(name, func(t *testing.T) {
			overlay := plantIn(t, c.file, c.right, c.wrong)
			out, err := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-run", "TestModel$", ".", "-soak", "1m").CombinedOutput()
			for symptom := range strings.SplitSeq(c.symptom, "|") {
				if err != nil && strings.Contains(string(out), symptom) {
					return
				}
			}
			t.Errorf("it was not caught as %q:\n%.2000s", c.symptom, out)
		})
	}
}

// plantIn returns an overlay for the go command, which leaves the file itself alone.
func plantIn(t *testing.T, file, right, wrong string) string {
	source, err := os.ReadFile(file)
	noError(t, err)
	if n := strings.Count(string(source), right); n != 1 {
		t.Fatalf("%s has %q %d times", file, right, n)
	}
	broken, overlay := filepath.Join(t.TempDir(), "broken.go"), filepath.Join(t.TempDir(), "overlay.json")
	noError(t, os.WriteFile(broken, []byte(strings.Replace(string(source), right, wrong, 1)), 0o600))
	spec, err := json.Marshal(map[string]any{"Replace": map[string]string{file: broken}})
	noError(t, err)
	noError(t, os.WriteFile(overlay, spec, 0o600))
	return overlay
}
