package remote

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/tierstore/tierstore/internal/origin/origintest"
)

func TestSaveReplacesOnlyWithAWholeFile(t *testing.T) {
	r := newRig(t, 1, 1024)
	r.impatient()
	m, dir := r.open(), t.TempDir()
	config, other := filepath.Join(dir, "config.json"), filepath.Join(t.TempDir(), "other")
	must(t, os.WriteFile(other, []byte("old"), 0o600))
	must(t, os.Link(other, config))
	save := func() error { return m.Save(t.Context(), dir, func(name string) bool { return name == "config.json" }) }
	holds := func(path, want string) {
		t.Helper()
		entries, _ := os.ReadDir(dir)
		if got, err := os.ReadFile(path); string(got) != want || len(entries) != 1 {
			t.Errorf("%s holds %q (%v), want %q; the folder has %v", path, got, err, want, entries)
		}
	}

	r.api.Set(origintest.Weather{Fault: origintest.Random(1, 1, origintest.ServerError)})
	wantError(t, save(), ErrOrigin, "503")
	holds(config, "old")

	r.api.Set(origintest.Weather{})
	must(t, save())
	holds(config, "{}")
	holds(other, "old")
}
