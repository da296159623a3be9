// Package nvrtctest gives tests a real NVRTC.
package nvrtctest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/tierstore/tierstore/internal/nvrtc"
)

// pinned is where fetch.sh puts its library, from the folder of a package in internal.
const pinned = "../../build/tools/nvrtc-12.0.76"

// Pinned returns the NVRTC that makes the embedded PTX, and skips the test if it has not been fetched.
func Pinned(t testing.TB) *nvrtc.Library {
	t.Helper()
	if _, err := os.Stat(pinned); err != nil {
		t.Skipf("%s is absent: run internal/nvrtc/fetch.sh", filepath.Base(pinned))
	}
	l, err := nvrtc.FindIn(pinned, nvrtc.Need{})
	if err != nil {
		t.Fatal(err)
	}
	return l
}

// Any returns the NVRTC that a store would find, or else the pinned one.
func Any(t testing.TB) *nvrtc.Library {
	t.Helper()
	if l, err := nvrtc.Find(nvrtc.Need{}); err == nil {
		return l
	}
	return Pinned(t)
}
