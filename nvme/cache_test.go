package nvme

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tierstore/tierstore/stats"

	diskprobe "github.com/tierstore/tierstore/internal/probe"
)

// testCache keeps all its entries under one kind.
type testCache struct {
	*Cache
	t testing.TB
}

func cacheIn(t testing.TB, dir string, limit int64) testCache {
	return testCache{NewCache(CacheOptions{Dir: dir, Limit: limit}, stats.New(nil)), t}
}

// payloadOf returns bytes that depend on the key alone.
func payloadOf(key string, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(keyHash("test", key)).Read(data)
	return data
}

func (c testCache) tryPut(key string, data []byte) (*Entry, error) {
	d, err := c.Create(c.t.Context(), "test", key, int64(len(data)))
	if err != nil {
		return nil, err
	}
	defer d.Close()
	if _, err := d.WriteAt(data, 0); err != nil {
		return nil, err
	}
	return d.Commit(c.t.Context(), int64(len(data)))
}

// put returns the path of a new entry that nobody has open.
func (c testCache) put(key string, size int) string {
	c.t.Helper()
	e, err := c.tryPut(key, payloadOf(key, size))
	must(c.t, err)
	must(c.t, e.Close())
	return e.Name()
}

func (c testCache) open(key string) *Entry {
	c.t.Helper()
	e, err := c.Open(c.t.Context(), "test", key)
	must(c.t, err)
	c.t.Cleanup(func() { must(c.t, e.Close()) })
	return e
}

// wantKeys checks which entries there are, in any order.
func (c testCache) wantKeys(keys ...string) {
	c.t.Helper()
	list, err := c.List(c.t.Context())
	must(c.t, err)
	have := map[string]bool{}
	for _, e := range list.Entries {
		have[e.Key] = true
	}
	for _, key := range keys {
		delete(have, key)
	}
	if len(have) > 0 || len(list.Entries) != len(keys) {
		c.t.Fatalf("the cache has %+v, want %q", list.Entries, keys)
	}
}

// folderBytes adds up the files while nobody changes them.
func (c testCache) folderBytes() (total int64, err error) {
	err = c.withLedger(c.t.Context(), func(*ledger) error {
		return filepath.Walk(c.Dir(), func(_ string, info fs.FileInfo, err error) error {
			if err == nil && !info.IsDir() {
				total += info.Size()
			}
			return err
		})
	})
	return total, err
}

func checkPayload(e *Entry, want []byte) error {
	got := make([]byte, e.Size())
	if err := e.Read(Span{Dst: got}); err != nil || bytes.Equal(got, want) {
		return err
	}
	return fmt.Errorf("%s has the wrong bytes", e.Name())
}

func wantErr(t testing.TB, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got the error %v, want %v with %q", err, kind, words)
	}
}

func TestEntryWrittenInAnyOrderReadsExactly(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for _, size := range []int{0, 1, chunkSize, chunkSize + 1, 3<<20 + 12345} {
		c, data := cacheIn(t, t.TempDir(), 0), payloadOf("k", size)
		d, err := c.Create(t.Context(), "test", "../../k", int64(size)+300_000)
		must(t, err)
		_, err = d.WriteAt(make([]byte, size/2+2*chunkSize), 0) // to be overwritten, or cut off
		must(t, err)
		var writers errgroup.Group
		for end := size; end > 0; {
			off := max(end-1-rng.IntN(3*chunkSize), 0)
			piece := data[off:end]
			writers.Go(func() error { _, err := d.WriteAt(piece, int64(off)); return err })
			end = off
		}
		must(t, writers.Wait())
		committed, err := d.Commit(t.Context(), int64(size))
		must(t, err)
		must(t, errors.Join(checkPayload(committed, data), committed.Close(), d.Close(), diskprobe.Evict(committed.Name())))

		e := c.open("../../k")
		if filepath.Dir(e.Name()) != c.Dir() {
			t.Errorf("%s lies outside %s", e.Name(), c.Dir())
		}
		whole, err := io.ReadAll(io.NewSectionReader(e, 0, math.MaxInt64))
		if err != nil || !bytes.Equal(whole, data) {
			t.Errorf("ReadAt gave %d bytes of %d: %v", len(whole), size, err)
		}
		if e.Read(Span{Dst: make([]byte, 1), Off: int64(size)}) == nil {
			t.Error("read past the payload")
		}
		for i := 0; i < 100 && size > 1<<20; i++ {
			checkRandomSpans(t, rng, e, data)
		}
	}
}

func checkRandomSpans(t *testing.T, rng *rand.Rand, e *Entry, data []byte) {
	t.Helper()
	spans := make([]Span, 1+rng.IntN(3))
	for i := range spans {
		s, n := randomSpan(rng, e.Size())
		s.Dst = make([]byte, n)
		spans[i] = s
	}
	must(t, e.Read(spans...))
	for _, s := range spans {
		want := s
		want.Dst = make([]byte, len(s.Dst))
		if want.gather(data[s.Off:]); !bytes.Equal(s.Dst, want.Dst) {
			t.Fatalf("wrong bytes: %d at %d, in runs of %d every %d", len(s.Dst), s.Off, s.Run, s.Stride)
		}
	}
}

func TestDraftRefusals(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	_, err := c.Create(t.Context(), "test", "k", math.MaxInt64)
	wantErr(t, err, ErrCacheFull, "free some of the disk")
	d, err := c.Create(t.Context(), "test", "k", 10)
	must(t, err)
	for off, fits := range map[int64]bool{-1: false, 0: true, 6: true, 7: false, math.MaxInt64: false} {
		if _, err := d.WriteAt([]byte("four"), off); (err == nil) != fits {
			t.Errorf("writing at %d: %v", off, err)
		}
	}
	if _, err := d.Commit(t.Context(), 10); err == nil || !strings.Contains(err.Error(), "byte 4") {
		t.Errorf("committing with a gap: %v", err)
	}
	must(t, d.Close())
	_, err = d.Commit(t.Context(), 4)
	wantErr(t, err, os.ErrClosed, "discarded")
	if n, err := c.folderBytes(); err != nil || n > ledgerCost {
		t.Errorf("%d bytes are left: %v", n, err)
	}
}

// entryCost is what an entry of smallPayload bytes takes of the limit.
const smallPayload, entryCost = 1000, 2 * sector

func TestEvictionTakesTheLeastRecentlyUsedThatIsNotOpen(t *testing.T) {
	c := cacheIn(t, t.TempDir(), ledgerCost+4*entryCost)
	foreign := []string{c.path("notes.entry"), c.path(draftsName, "notes.draft")}
	c.put("open", smallPayload)
	held := c.open("open")
	for _, path := range foreign {
		must(t, os.WriteFile(path, nil, 0o600))
	}
	must(t, os.Chtimes(held.Name(), time.Unix(1, 0), time.Time{}))
	for i, key := range []string{"a", "b", "c"} {
		must(t, os.Chtimes(c.put(key, smallPayload), time.Unix(int64(2+i), 0), time.Time{}))
	}
	must(t, c.open("a").Close())
	c.put("d", smallPayload)
	c.wantKeys("open", "a", "c", "d")

	_, err := c.tryPut("large", make([]byte, 3*entryCost))
	wantErr(t, err, ErrCacheFull, "in use; unload")
	c.wantKeys("open", "a", "c", "d")

	if pruned, err := c.Prune(t.Context(), 0); err != nil || pruned != (Pruned{Entries: 3, Bytes: 3 * entryCost}) {
		t.Errorf("pruned %+v: %v", pruned, err)
	}
	c.wantKeys("open")
	must(t, checkPayload(held, payloadOf("open", smallPayload)))
	for _, path := range foreign {
		must(t, os.Remove(path))
	}
}

func TestEvictionSeldomScans(t *testing.T) {
	const fit = 25
	c := cacheIn(t, t.TempDir(), ledgerCost+fit*entryCost)
	for i := range 4 * fit {
		c.put(fmt.Sprint(i), smallPayload)
	}
	if c.scans != 4 {
		t.Errorf("%d scans, want one for each turnover of the folder", c.scans)
	}
}

func TestEntryDeletedByHandLeavesItsRoom(t *testing.T) {
	c := cacheIn(t, t.TempDir(), ledgerCost+3*entryCost)
	for i, key := range []string{"a", "b", "c"} {
		must(t, os.Chtimes(c.put(key, smallPayload), time.Unix(int64(1+i), 0), time.Time{}))
	}
	must(t, os.Remove(c.put("d", smallPayload)))
	must(t, os.Chtimes(c.Dir(), time.Time{}, time.Unix(1, 0))) // the kernel's clock may not have ticked yet
	c.put("e", smallPayload)
	c.wantKeys("b", "c", "e")
}

func TestFolderDeletedByHandIsMadeAgain(t *testing.T) {
	c := cacheIn(t, filepath.Join(t.TempDir(), "cache"), ledgerCost+entryCost)
	must(t, os.Remove(c.put("a", smallPayload)))
	c.put("b", smallPayload)
	must(t, os.RemoveAll(c.Dir()))
	c.put("c", smallPayload)
	c.wantKeys("c")
}

func TestLimitNeverFillsTheDisk(t *testing.T) {
	const gib = 1 << 30
	for _, c := range []struct{ wanted, room, limit int64 }{
		{0, 90 * gib, 50 * gib}, {0, 10 * gib, 8 * gib}, {70 * gib, 90 * gib, 70 * gib}, {70 * gib, 10 * gib, 9 * gib}, {gib, 1, 0},
	} {
		if got := limitOn(c.wanted, 100*gib, c.room); got != c.limit {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestReplacedEntryKeepsServingItsReaders(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	c.put("k", 100)
	first, second := c.open("k"), c.open("k")
	replacement, err := c.tryPut("k", []byte("new"))
	must(t, err)
	must(t, errors.Join(replacement.Close(), checkPayload(first, payloadOf("k", 100)), checkPayload(c.open("k"), []byte("new"))))
	if first.Version() != second.Version() || first.Version() == replacement.Version() {
		t.Errorf("versions %s, %s and %s", first.Version(), second.Version(), replacement.Version())
	}
}

func TestRivalsWithTheSameBytesShareOneFile(t *testing.T) {
	for rivals, wantShared := range map[string]bool{"mine": true, "ours": false} {
		c := cacheIn(t, t.TempDir(), 0)
		d, err := c.Create(t.Context(), "test", "k", 4)
		must(t, err)
		_, err = d.WriteAt([]byte("mine"), 0)
		must(t, err)
		rival, err := c.tryPut("k", []byte(rivals))
		must(t, err)
		e, err := d.Commit(t.Context(), 4)
		must(t, err)
		must(t, errors.Join(checkPayload(e, []byte("mine")), checkPayload(c.open("k"), []byte("mine"))))
		if shared := e.file.watch.opened.inode == rival.file.watch.opened.inode; shared != wantShared {
			t.Errorf("beside a rival with %q, sharing a file is %t", rivals, shared)
		}
		if drafts, _ := os.ReadDir(c.path(draftsName)); len(drafts) > 0 {
			t.Errorf("%d drafts are left", len(drafts))
		}
		must(t, errors.Join(e.Close(), rival.Close(), d.Close()))
	}
}

func TestLockIsForOneKeyAndCanBeGivenUp(t *testing.T) {
	c := cacheIn(t, t.TempDir(), 0)
	unlock, err := c.Lock(t.Context(), "test", "k")
	must(t, err)
	other, err := c.Lock(t.Context(), "test", "other")
	must(t, err)
	defer other()
	c.put("k", 1)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = c.Lock(ctx, "test", "k")
	wantErr(t, err, context.Canceled, "")
	go unlock()
	again, err := c.Lock(t.Context(), "test", "k")
	must(t, err)
	again()
}

func TestUnusableFolders(t *testing.T) {
	file, _ := writeRandom(t, 1)
	t.Setenv("TIERSTORE_CACHE_DIR", "")
	t.Setenv("XDG_CACHE_HOME", "")
	t.Setenv("HOME", "")
	for _, dir := range []string{"", file, filepath.Join(file, "below")} {
		c := cacheIn(t, dir, 0)
		_, err := c.Open(t.Context(), "test", "k")
		wantErr(t, err, ErrNoEntry, "")
		_, err = c.tryPut("k", nil)
		wantErr(t, err, ErrCacheUnwritable, "TIERSTORE_CACHE_DIR")
	}
}

func BenchmarkEntryRead(b *testing.B) {
	const size, piece = 64 << 20, 2 << 20
	c := cacheIn(b, b.TempDir(), 0)
	c.put("k", size+piece)
	plain, _ := writeRandom(b, size+piece)
	unchecked, err := Open(plain, Auto, c.counters)
	must(b, err)
	defer unchecked.Close()
	for name, read := range map[string]func(...Span) error{"file": unchecked.Read, "entry": c.open("k").Read} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(piece)
			dst := make([]byte, piece)
			for off := int64(0); b.Loop(); off = (off + piece) % size {
				must(b, read(Span{Dst: dst, Off: off + 256}))
			}
		})
	}
}
