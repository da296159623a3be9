package cudatest

import (
	"cmp"
	_ "embed" // for the source
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

//go:embed fake/libcuda.c
var source string

// install writes a new copy of the library, which the loader then gives variables of its own.
func install(t testing.TB) (path string) {
	t.Helper()
	library, err := compiled()
	if err != nil {
		t.Fatal(err)
	}
	path = filepath.Join(t.TempDir(), "libcuda.so")
	if err := os.WriteFile(path, library, 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

var compiled = sync.OnceValues(func() ([]byte, error) {
	dir, err := os.MkdirTemp("", "cudatest")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "libcuda.so")
	args := strings.Fields(cmp.Or(strings.TrimSpace(os.Getenv("CC")), "cc") + " -Wall -Wextra -shared -fPIC -pthread -x c - -o")
	cc := exec.Command(args[0], append(args[1:], path)...)
	cc.Stdin = strings.NewReader(source)
	if output, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compiling the scripted driver: %w; set CC to a C compiler\n%s", err, output)
	}
	return os.ReadFile(path)
})
