package main

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/tiered"
)

func TestTopWithoutATerminal(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	expect := func(status int, want string, flags ...string) string {
		t.Helper()
		var out strings.Builder
		got := execute(t.Context(), append([]string{"top", "--socket", socket}, flags...), &out, &out)
		if got != status || !strings.Contains(out.String(), want) {
			t.Errorf("top %v exited %d, want %d and %q:\n%s", flags, got, status, want, &out)
		}
		return out.String()
	}
	expect(exitUsage, "give 100ms or more", "--interval", "0s")
	expect(exitFailure, socket)

	store, err := tiered.Open(tiered.Options{Device: "sim", VRAM: 64 << 20, RAM: 64 << 20, Socket: socket})
	if err != nil {
		t.Fatal(err)
	}
	defer store.Close()
	if _, err := store.Load(t.Context(), writeTwoLayers(t)); err != nil {
		t.Fatal(err)
	}
	t.Setenv("LC_ALL", "en_GB.UTF-8")
	expect(exitOK, "sim (simulated, not a real GPU)  healthy")
	expect(exitOK, "dense   ··\n")
	expect(exitOK, "dense   ..\n", "--ascii")
	t.Setenv("LC_ALL", "C")
	expect(exitOK, "dense   ..\n")

	var status tiered.Status
	if err := json.Unmarshal([]byte(expect(exitOK, "layers.1", "--json")), &status); err != nil || len(status.Models) != 1 {
		t.Errorf("--json gave %+v (%v), want one model", status, err)
	}
}
