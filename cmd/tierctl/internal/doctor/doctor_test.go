package doctor

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/tierstore/tierstore/internal/sysinfo"
	"github.com/tierstore/tierstore/vram"
)

func expect(t *testing.T, c Check, status Status, remedy string) {
	t.Helper()
	if c.Status != status || !strings.Contains(c.Remedy, remedy) || status == OK && c.Remedy != "" {
		t.Errorf("got %+v; want %s with a remedy of %q", c, status, remedy)
	}
}

func expectEmpty(t *testing.T, folder string) {
	t.Helper()
	if left, err := os.ReadDir(folder); err != nil || len(left) > 0 {
		t.Errorf("left %v behind (%v)", left, err)
	}
}

func TestKernelSettings(t *testing.T) {
	with := func(name, text string) fstest.MapFS { return fstest.MapFS{name: {Data: []byte(text)}} }
	expect(t, checkHugePages(with(hugePagesFile, "always [madvise] never\n")), OK, "")
	expect(t, checkHugePages(with(hugePagesFile, "always madvise [never]\n")), Warn, "echo madvise")
	expect(t, checkHugePages(fstest.MapFS{}), Skipped, "")
	expect(t, checkMappings(with(mappingsFile, "65530\n")), OK, "")
	expect(t, checkMappings(with(mappingsFile, "1000\n")), Warn, "sysctl")
	expect(t, checkMappings(fstest.MapFS{}), Skipped, "")
}

func TestMemoryNamesWhatLimitsIt(t *testing.T) {
	expect(t, checkMemory(sysinfo.Mem{Total: 64 << 30, Available: 32 << 30, Limit: "/proc/meminfo"}, nil), OK, "")
	expect(t, checkMemory(sysinfo.Mem{Total: 64 << 30, Available: 4 << 30, Limit: "/proc/meminfo"}, nil), Warn, "add RAM")
	expect(t, checkMemory(sysinfo.Mem{Total: 1 << 30, Available: 1 << 30, Limit: "/sys/fs/cgroup/memory.max"}, nil), Warn, "cgroup")
	expect(t, checkMemory(sysinfo.Mem{}, errors.New("no /proc")), Warn, "--ram")
}

func TestWithoutAGPU(t *testing.T) {
	checks := append(checkDriver(filepath.Join(t.TempDir(), "absent.so")), checkLink(nil)...)
	expect(t, checks[0], Warn, "install")
	for _, c := range checks[1:] {
		expect(t, c, Skipped, "")
	}
}

func TestAFailingDeviceIsAFinding(t *testing.T) {
	for call, want := range map[string][2]Status{"Pin": {Warn, Skipped}, "Create": {OK, Warn}} {
		dev, err := vram.NewSim(vram.SimOptions{Fault: func(name string) error {
			if name == call {
				return errors.New("refused")
			}
			return nil
		}})
		if err != nil {
			t.Fatal(err)
		}
		for i, c := range checkLink(dev) {
			expect(t, c, want[i], "")
		}
		if err := dev.Close(); err != nil {
			t.Errorf("after a failed %s: %v", call, err)
		}
	}
}

func TestTheTestFileIsRemoved(t *testing.T) {
	folder := t.TempDir()
	if checks := checkDisk(t.Context(), folder, 4*leastSample); checks[0].Status == Skipped {
		t.Errorf("got %+v; want a read", checks)
	}
	expectEmpty(t, folder)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Examine(ctx, nil, folder); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the interrupt", err)
	}
	expectEmpty(t, folder)
}

func TestAFolderThatTakesNoFile(t *testing.T) {
	folder := t.TempDir()
	expect(t, checkDisk(t.Context(), folder, leastSample)[0], Skipped, "64 MiB free")
	expect(t, checkDisk(t.Context(), filepath.Join(folder, "gone"), 1<<40)[0], Skipped, "writable")
	expectEmpty(t, folder)

	// With a model in it, nothing needs writing.
	sample, err := writeSample(t.Context(), folder, leastSample)
	if err == nil {
		err = os.Rename(sample, filepath.Join(folder, "m.gguf"))
	}
	if err != nil {
		t.Fatal(err)
	}
	if checks := checkDisk(t.Context(), folder, 0); checks[0].Status == Skipped {
		t.Errorf("got %+v; want the model read", checks)
	}
}
