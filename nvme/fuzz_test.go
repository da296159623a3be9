package nvme

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"testing"

	"github.com/zeebo/xxh3"
)

// quickDir returns a folder in memory if there is one, where a fuzzer need not wait for a disk.
func quickDir(t testing.TB) string {
	dir, err := os.MkdirTemp("/dev/shm", "tierstore-fuzz") //nolint:usetesting // t.TempDir may be on a disk
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return dir
}

// The checksums that reseal can make right again.
const (
	sealChunks = 1 << iota
	sealTable
	sealHeader
	sealPreamble
	sealLedger
)

// layoutOf reads an entry as docs/reference/cache.md lays it out, with no help from the parser.
func layoutOf(file []byte) (head, payload, table []byte) {
	if len(file) < fixedSize {
		return nil, nil, nil
	}
	label := int64(le.Uint32(file[40:])) + int64(le.Uint32(file[44:])) + int64(le.Uint32(file[48:]))
	start := roundUp(fixedSize+label+sumSize, sector)
	if start > int64(len(file)) {
		return nil, nil, nil
	}
	end := start + int64(min(le.Uint64(file[16:]), uint64(int64(len(file))-start)))
	return file[:start], file[start:end], file[end:]
}

func reseal(file []byte, seals uint8) {
	head, payload, table := layoutOf(file)
	if head == nil {
		return
	}
	if seals&sealChunks != 0 {
		var sums []byte
		for chunk := range slices.Chunk(payload, chunkSize) {
			sums = le.AppendUint64(sums, xxh3.Hash(chunk))
		}
		copy(table, sums)
	}
	if seals&sealTable != 0 {
		le.PutUint64(head[32:], xxh3.Hash(table))
	}
	if seals&sealPreamble != 0 {
		le.PutUint32(head[12:], uint32(xxh3.Hash(head[:12])))
	}
	if body := len(head) - sumSize; seals&sealHeader != 0 {
		le.PutUint64(head[body:], xxh3.Hash(head[:body]))
	}
}

// FuzzCacheEntry patches and resizes an entry, makes some of its checksums right
// again, and puts it in a folder beside a ledger of any contents.
func FuzzCacheEntry(f *testing.F) {
	const all = sealChunks | sealTable | sealHeader | sealPreamble | sealLedger
	f.Add(uint8(1), uint32(0), []byte{}, int16(0), uint8(0), []byte{}, uint32(0), uint32(100))
	f.Add(uint8(0), uint32(8), []byte{2}, int16(0), uint8(all), make([]byte, 8), uint32(0), uint32(0))
	f.Add(uint8(1), uint32(16), []byte{99}, int16(-1), uint8(all), bytes.Repeat([]byte{0x7f}, 8), uint32(5), uint32(9))
	f.Add(uint8(2), uint32(48), []byte{0, 16}, int16(sector), uint8(all), bytes.Repeat([]byte{0xff}, 8), uint32(0), uint32(chunkSize))
	f.Add(uint8(3), uint32(sector+chunkSize), []byte("x"), int16(0), uint8(sealHeader), []byte("x"), uint32(chunkSize-1), uint32(2))

	c := cacheIn(f, quickDir(f), 1<<20)
	var path string
	var sound [][]byte
	for _, size := range []int{0, 100, chunkSize, chunkSize + 100} {
		path = c.put("key", size)
		file, err := os.ReadFile(path)
		must(f, err)
		sound = append(sound, file)
	}

	f.Fuzz(func(t *testing.T, which uint8, at uint32, patch []byte, grow int16, seals uint8, count []byte, off, n uint32) {
		original := sound[int(which)%len(sound)]
		file := make([]byte, max(len(original)+int(grow), 0))
		copy(file, original)
		copy(file[int(at)%(len(file)+1):], patch)
		reseal(file, seals)
		if seals&sealLedger != 0 && len(count) >= 8 {
			count = le.AppendUint64(count[:8:8], xxh3.Hash(count[:8]))
		}
		must(t, errors.Join(os.WriteFile(path, file, 0o600), os.WriteFile(c.path(ledgerName), count, 0o600)))

		// Only a header that was sealed again can vouch for other bytes than the original.
		_, want, _ := layoutOf(original)
		if seals&sealHeader != 0 {
			_, want, _ = layoutOf(file)
		}
		e, err := c.Open(t.Context(), "test", "key")
		switch _, statErr := os.Stat(path); {
		case err == nil:
			defer e.Close()
			must(t, checkPayload(e, want))
			from := int(off) % (len(want) + 1)
			got := make([]byte, int(n)%(len(want)-from+1))
			if err := e.Read(Span{Dst: got, Off: int64(from)}); err != nil || !bytes.HasPrefix(want[from:], got) {
				t.Fatalf("%d bytes at %d are wrong, error %v", len(got), from, err)
			}
		case bytes.Equal(file, original):
			t.Fatalf("a sound entry was refused: %v", err)
		case errors.Is(err, ErrCacheVersion):
			must(t, statErr)
		case !errors.Is(err, ErrNoEntry) || statErr == nil:
			t.Fatalf("a damaged entry gave %v, and stat then %v", err, statErr)
		}

		// Whatever the ledger says, there is room.
		d, err := c.Create(t.Context(), "test", "other", 1)
		must(t, err)
		must(t, d.Close())
	})
}
