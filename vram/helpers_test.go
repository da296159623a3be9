package vram_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/vram"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open skips the test if the device is not there. The simulator's Close reports leaks.
func open(t *testing.T, name string) vram.Device {
	t.Helper()
	dev, err := vram.Open(name)
	if errors.Is(err, vram.ErrNoDevice) {
		t.Skip(err)
	}
	check(t, err)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev
}

func onEachDevice(t *testing.T, test func(*testing.T, vram.Device)) {
	for _, name := range []string{"sim", "cuda:0"} {
		t.Run(name, func(t *testing.T) { test(t, open(t, name)) })
	}
}

func newStream(t *testing.T, dev vram.Device) vram.StreamID {
	t.Helper()
	s, err := dev.NewStream()
	check(t, err)
	t.Cleanup(func() { check(t, errors.Join(dev.Sync(s), dev.DestroyStream(s))) })
	return s
}

func newEvent(t *testing.T, dev vram.Device) vram.Event {
	t.Helper()
	e, err := dev.NewEvent(true)
	check(t, err)
	t.Cleanup(func() { check(t, dev.DestroyEvent(e)) })
	return e
}

func alloc(t *testing.T, dev vram.Device, size int64) vram.Ptr {
	t.Helper()
	b, err := vram.Alloc(dev, size)
	check(t, err)
	t.Cleanup(func() { check(t, b.Free()) })
	return b.Ptr
}

// noise returns pinned memory that holds random bytes.
func noise(t *testing.T, dev vram.Device, size int64) []byte {
	t.Helper()
	mem, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	for i := range mem {
		mem[i] = byte(rand.Uint32())
	}
	check(t, dev.Pin(mem))
	t.Cleanup(func() { check(t, errors.Join(dev.Unpin(mem), unix.Munmap(mem))) })
	return mem
}

// expect checks the bytes at an address, as the work queued on s leaves them.
func expect(t *testing.T, dev vram.Device, s vram.StreamID, at vram.Ptr, want []byte) {
	t.Helper()
	got := noise(t, dev, int64(len(want)))
	check(t, dev.Download(s, got, at))
	check(t, dev.Sync(s))
	if !bytes.Equal(got, want) {
		t.Fatalf("the device holds %x..., want %x...", got[:8], want[:8])
	}
}
