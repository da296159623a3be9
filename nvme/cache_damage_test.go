package nvme

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

const damageSize = 2*chunkSize + 100

func flip(t *testing.T, path string, off int64) {
	t.Helper()
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_NOATIME, 0)
	must(t, err)
	var b [1]byte
	_, readErr := file.ReadAt(b[:], off)
	b[0] ^= 2
	_, writeErr := file.WriteAt(b[:], off)
	must(t, errors.Join(readErr, writeErr, file.Close()))
}

func TestOpenRemovesDamagedEntries(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	expect := func(harm func(path string)) {
		t.Helper()
		harm(c.put("k", damageSize))
		_, err := c.Open(t.Context(), "test", "k")
		wantErr(t, err, ErrNoEntry, "has been removed")
		wantErr(t, err, ErrDamaged, "")
		c.wantKeys()
	}
	const table = sector + damageSize
	for off := int64(0); off < fixedSize+12; off += 3 {
		expect(func(path string) { flip(t, path, off) })
	}
	for _, off := range []int64{8, 1000, sector - 1, sector, table - 1, table + 3*sumSize - 1} {
		expect(func(path string) { flip(t, path, off) })
	}
	for _, size := range []int64{0, 20, 100, sector, table, table + 3*sumSize + 1} {
		expect(func(path string) { must(t, os.Truncate(path, size)) })
	}
	expect(func(path string) { must(t, os.Rename(c.put("other", damageSize), path)) })
	expect(func(path string) {
		before, err := os.Stat(path)
		must(t, err)
		flip(t, path, sector)
		must(t, os.Chtimes(path, before.ModTime(), before.ModTime()))
	})
}

func TestDamageIsFoundInEveryStepOfALongRead(t *testing.T) {
	const size = mappedPiece + 2*acceptStep + 100
	c := cacheIn(t, t.TempDir(), 0)
	c.put("k", size)
	must(t, checkPayload(c.open("k"), payloadOf("k", size)))
	for _, off := range []int64{0, acceptStep - 1, acceptStep, mappedPiece + acceptStep, size - 101, size - 1} {
		path := c.put("k", size)
		e := c.open("k")
		flip(t, path, sector+off)
		wantErr(t, e.Read(Span{Dst: make([]byte, size)}), ErrDamaged, path)
	}
}

func TestDamageToAnOpenEntryFailsItsReads(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	for _, s := range []Span{
		{Dst: make([]byte, damageSize)},
		{Dst: make([]byte, 1), Off: chunkSize},
		{Dst: make([]byte, 20), Run: 10, Stride: chunkSize},
	} {
		path := c.put("k", damageSize)
		e := c.open("k")
		flip(t, path, sector+chunkSize+5)
		must(t, e.Read(Span{Dst: make([]byte, chunkSize)}))
		wantErr(t, e.Read(s), ErrDamaged, path)
		wantErr(t, e.Read(), ErrDamaged, path)
		c.wantKeys()
	}

	path := c.put("k", damageSize)
	first, second := c.open("k"), c.open("k")
	must(t, os.Truncate(path, sector))
	wantErr(t, checkPayload(first, nil), ErrDamaged, "length")
	c.put("k", damageSize)
	wantErr(t, checkPayload(second, nil), ErrDamaged, "length")
	c.wantKeys("k") // the one made again is not the damaged one
}

func TestOnlyATouchedEntryIsCheckedWhole(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	path := c.put("k", damageSize)
	wantRead := func(want uint64) {
		t.Helper()
		c.counters.Reset()
		c.open("k")
		if s := c.counters.Snapshot(); s.NVMeMappedBytes+s.NVMeDirectBytes+s.NVMeBufferedBytes != want {
			t.Errorf("opening should read %d bytes: %v", want, s)
		}
	}
	wantRead(0)
	flip(t, path, sector)
	flip(t, path, sector)
	wantRead(damageSize)
	wantRead(0)
}

func TestNewerFormatIsLeftAlone(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	path := c.put("k", 1)
	newer, err := binary.Append(nil, le, newPreamble(entryVersion+1))
	must(t, errors.Join(err, os.WriteFile(path, newer, 0o600)))

	_, err = c.Open(t.Context(), "test", "k")
	wantErr(t, err, ErrCacheVersion, path+" has version 2")
	_, err = c.tryPut("k", nil)
	wantErr(t, err, ErrCacheVersion, path)
	_, err = c.Prune(t.Context(), 0)
	must(t, err)
	if now, err := os.ReadFile(path); err != nil || !bytes.Equal(now, newer) {
		t.Errorf("the entry is now %q: %v", now, err)
	}
}

// The fixture was written once, and is never to be made again.
func TestFormatVersion1AlwaysOpens(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	must(t, os.CopyFS(c.Dir(), os.DirFS("testdata/cache-v1")))
	e := c.open("fixture")
	must(t, checkPayload(e, bytes.Repeat([]byte("version 1\n"), 6600)))
}
