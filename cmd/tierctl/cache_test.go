package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/tiered"
)

func TestCacheCommand(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cache")
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	cache := func(exit int, want string, args ...string) []byte {
		t.Helper()
		var out bytes.Buffer
		got := execute(t.Context(), append([]string{"cache", "--cache-dir", dir}, args...), &out, &out)
		if got != exit || !strings.Contains(out.String(), want) {
			t.Fatalf("cache %v: exit %d, want %d and %q in:\n%s", args, got, exit, want, &out)
		}
		return out.Bytes()
	}

	cache(exitOK, `"entries": []`, "--json")
	cache(exitOK, "Verified 0 entries", "verify")
	cache(exitOK, "Removed  0 entries", "prune")
	cache(exitUsage, "clean", "clean")
	cache(exitUsage, "above zero", "prune", "--cache-size", "0")
	if _, err := os.Stat(dir); err == nil {
		t.Error("looking at the folder made it")
	}

	store, err := tiered.Open(tiered.Options{Device: "none", CacheDir: dir})
	check(err)
	defer func() { check(store.Close()) }()
	for _, key := range []string{"old", "damaged", "new\x1b[2J", "loaded"} {
		m, err := store.Consumer(0).Publish(t.Context(), key, tiered.Weight{Name: "w", DType: "U8", Shape: []int64{1 << 20}, Host: make([]byte, 1<<20)})
		if check(err); key != "loaded" {
			check(m.Unload(t.Context()))
		}
	}
	cache(exitOK, `new\x1b[2J`)
	cache(exitOK, "in use", "list", "--cache-size", "10%")
	cache(exitOK, `"verified_entries": 4`, "verify", "--json")

	var list nvme.Listing
	check(json.Unmarshal(cache(exitOK, "", "--json"), &list))
	for _, e := range list.Entries {
		if e.Key == "damaged" {
			data, err := os.ReadFile(e.Path)
			check(err)
			data[len(data)/2]++
			check(os.WriteFile(e.Path, data, 0o600))
		}
	}
	cache(exitFailure, `weights "damaged": damaged cache entry`, "verify")
	cache(exitOK, "Verified 3 entries", "verify")
	cache(exitOK, "Removed  1 entry", "prune", "--cache-size", "2.5MiB")
	cache(exitOK, `"left_entries": 1`, "prune", "--json")
	cache(exitOK, "loaded")
}
