package vram_test

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/vram"
)

// The limit is the whole process's, so the test meets it in one of its own.
func TestSimRecoversFromTheLimitOnMappings(t *testing.T) {
	text, err := os.ReadFile("/proc/sys/vm/max_map_count")
	check(t, err)
	limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	check(t, err)
	if limit > 1<<20 {
		t.Skipf("vm.max_map_count is %d, too many to use up", limit)
	}
	const inChild = "TIERSTORE_TEST_EXHAUST_MAPPINGS"
	if os.Getenv(inChild) == "" {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		child := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), inChild+"=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}

	dev := open(t, "sim")
	granule, page := dev.Info().Granule, os.Getpagesize()
	const slots = 1000
	base, err := dev.Reserve(slots * granule)
	check(t, err)
	at := func(i int) vram.Ptr { return base + vram.Ptr(int64(i)*granule) }
	h, err := dev.Create(granule)
	check(t, err)

	// Something else takes all but a few hundred mappings, and the device the rest.
	maps, err := os.ReadFile("/proc/self/maps")
	check(t, err)
	taken := int(limit) - strings.Count(string(maps), "\n") - slots/2
	other, err := unix.Mmap(-1, 0, taken*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	for i := 1; i < taken; i += 2 {
		check(t, unix.Mprotect(other[i*page:][:page], unix.PROT_READ))
	}
	for range 2 {
		mapped := 0
		for ; mapped < slots; mapped++ {
			if err = dev.Map(at(mapped), granule, h); err != nil {
				break
			}
		}
		if mapped == 0 || err == nil || !strings.Contains(err.Error(), "raise vm.max_map_count") {
			t.Fatalf("after %d mappings: %v", mapped, err)
		}
		at(0).Host(1)[0] = byte(mapped)
		if got := at(mapped - 1).Host(1)[0]; got != byte(mapped) {
			t.Errorf("the last mapping shows %d, want %d", got, byte(mapped))
		}
		for i := range mapped {
			check(t, dev.Unmap(at(i), granule))
		}
	}
	check(t, unix.Munmap(other))
	check(t, dev.Destroy(h))
	check(t, dev.Unreserve(base, slots*granule))
}
