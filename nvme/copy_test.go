package nvme

import (
	"bytes"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAFaultInALargeCopyCanBeRecovered(t *testing.T) {
	const size = 1 << 20
	path, _ := writeRandom(t, size/2)
	file, err := os.Open(path)
	must(t, err)
	defer file.Close()
	tooLong, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_SHARED)
	must(t, err)
	defer func() { must(t, unix.Munmap(tooLong)) }()
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if _, fault := recover().(interface{ Addr() uintptr }); !fault {
			t.Error("reading past the file's end was no fault")
		}
	}()
	copyBytes(make([]byte, size), tooLong)
}

func TestCopyBytesAtEveryAlignment(t *testing.T) {
	src := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for shift := range 130 {
		n := 300<<10 + shift*7
		got, want := make([]byte, n+256), make([]byte, n+256)
		copyBytes(got[shift:shift+n], src[shift*3:])
		copy(want[shift:shift+n], src[shift*3:])
		if !bytes.Equal(got, want) {
			t.Fatalf("%d bytes at offset %d came out wrong", n, shift)
		}
	}
}
