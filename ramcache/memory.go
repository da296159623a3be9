package ramcache

import (
	"errors"
	"math"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	hugePage = 2 << 20
	// One thread clears fresh pages far more slowly than the link moves them,
	// so a buffer gets a thread for every huge page, up to this many.
	touchThreads = 8
)

var pageSize = int64(os.Getpagesize())

// Cost returns what an entry of the given size is charged: whole pages, at least one.
func Cost(size int64) int64 {
	if size > math.MaxInt64-pageSize {
		return math.MaxInt64
	}
	return (max(size, 1) + pageSize - 1) &^ (pageSize - 1)
}

// mapMemory returns size bytes, whole pages, of resident anonymous memory.
func mapMemory(size int64) ([]byte, error) {
	slack, pages := int64(0), unix.MADV_NOHUGEPAGE
	if size >= hugePage {
		slack, pages = hugePage, unix.MADV_HUGEPAGE
	}
	p, err := unix.MmapPtr(-1, 0, nil, uintptr(size+slack),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	mem := unsafe.Slice((*byte)(p), size+slack)
	if slack > 0 {
		start := int64(-uintptr(p) % hugePage)
		if err := unmapMemory(mem[start+size:]); err != nil {
			return nil, errors.Join(err, unmapMemory(mem))
		}
		if err := unmapMemory(mem[:start]); err != nil {
			return nil, errors.Join(err, unmapMemory(mem[:start+size]))
		}
		mem = mem[start : start+size]
	}
	// After a fork, copy-on-write would move our pages from under the device.
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(err, unmapMemory(mem))
	}
	_ = unix.Madvise(mem, pages) // refused by a kernel without huge pages
	touch(mem)
	return mem, nil
}

func unmapMemory(mem []byte) error {
	if len(mem) == 0 {
		return nil
	}
	return unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem)))
}

// abandonMemory gives back mem's pages but not its addresses.
func abandonMemory(mem []byte) error { return unix.Madvise(mem, unix.MADV_DONTNEED) }

// touch makes mem resident. It faults rather than asking the kernel to populate,
// which would hold the address space's lock against other threads' mmap.
func touch(mem []byte) {
	threads := max(1, min(len(mem)/hugePage, touchThreads, runtime.GOMAXPROCS(0)))
	share := len(mem) / threads &^ (hugePage - 1)
	var wg sync.WaitGroup
	for i := range threads - 1 {
		wg.Go(func() { touchPages(mem[i*share:][:share]) })
	}
	touchPages(mem[(threads-1)*share:])
	wg.Wait()
}

func touchPages(mem []byte) {
	for i := 0; i < len(mem); i += int(pageSize) {
		mem[i] = 0
	}
}
