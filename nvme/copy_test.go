package nvme

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestCopyBytesAtEveryAlignment(t *testing.T) { checkAtEveryAlignment(t, copyBytes) }

func checkAtEveryAlignment(t *testing.T, copyBytes func(dst, src []byte)) {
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
