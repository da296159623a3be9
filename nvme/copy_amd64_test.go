package nvme

import (
	"os"
	"runtime/debug"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// copyBytes takes only one of these on a given machine.
var largeCopies = map[string]func(dst, src []byte){
	"past the caches": copyPastCaches,
	"into the caches": func(dst, src []byte) { moveBytes(&dst[0], &src[0], len(dst)) },
}

func TestLargeCopiesAtEveryAlignment(t *testing.T) {
	for name, large := range largeCopies {
		t.Run(name, func(t *testing.T) { checkAtEveryAlignment(t, large) })
	}
}

func TestAFaultInALargeCopyCanBeRecovered(t *testing.T) {
	const size = 1 << 20
	path, _ := writeRandom(t, size/2)
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	tooLong, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	defer func() { must(t, unix.Munmap(tooLong)) }()
	for name, large := range largeCopies {
		t.Run(name, func(t *testing.T) {
			defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
			defer func() {
				if _, fault := recover().(interface{ Addr() uintptr }); !fault {
					t.Error("reading past the file's end was no fault")
				}
			}()
			large(make([]byte, size), tooLong)
		})
	}
}

func TestCachesAreLeftAloneWhileCopiesIntoThemAreSlow(t *testing.T) {
	const piece, fast, slow = 2 << 20, 300 * time.Microsecond, time.Millisecond
	var judge cacheJudge
	copied := func(most int, took func(i int) time.Duration) (pieces int) {
		for ; pieces < most && judge.worthUsing(piece); pieces++ {
			judge.observe(piece, took(pieces))
		}
		return pieces
	}
	stalls := func(i int) time.Duration {
		if i < 64 || i%3 == 0 {
			return time.Second
		}
		return fast
	}
	if n := copied(10000, stalls); n != 10000 {
		t.Fatalf("a cold lap and some stalls ended it after %d pieces", n)
	}
	for range 2 {
		if n := copied(10000, func(int) time.Duration { return slow }); n < 100 || n > 130 {
			t.Fatalf("it took %d slow pieces to give up", n)
		}
		rested := piece
		for ; !judge.worthUsing(piece); rested += piece {
			continue
		}
		if rested != restBytes {
			t.Fatalf("the next try came after %d bytes", rested)
		}
	}
}
