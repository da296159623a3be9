package nvme

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sort"
	"sync"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"
)

// Draft is an entry being written, which nobody can open before its Commit.
// It is safe for concurrent use.
type Draft struct {
	cache  *Cache
	header *header
	bound  int64

	// inUse is held shared by every write, and exclusively by Commit and Close.
	inUse    sync.RWMutex
	file     *os.File // nil once committed or closed
	reserved cacheFile
	former   uint64 // the inode of the entry that it is known to replace

	mu      sync.Mutex
	written []extent // in order, and apart
	sums    []uint64 // of the chunks that one write covered; the others' are 0 until Commit
}

// Create reserves room for an entry of at most bound bytes, evicting the least
// recently used ones as needed. If it fails for lack of room it has evicted none.
// The draft must be closed.
func (c *Cache) Create(ctx context.Context, kind, key string, bound int64) (*Draft, error) {
	h, err := newHeader(kind, key)
	if err != nil {
		return nil, err
	}
	if bound < 0 {
		return nil, fmt.Errorf("a cache entry cannot have %d bytes", bound)
	}
	h.Size = min(bound, maxPayload)
	d := &Draft{cache: c, header: h, bound: bound}
	former, _ := statFile(d.target())
	d.former = former.inode
	if err := despiteDeletion(func() error { return c.withLedger(ctx, d.start) }); err != nil {
		return nil, err
	}
	// Taking the blocks now makes a full disk fail before the work rather than after it.
	err = onPath("allocate", d.file.Name(), func() error { return unix.Fallocate(int(d.file.Fd()), 0, 0, h.fileSize()) })
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return nil, errors.Join(writeError(err), d.Close())
	}
	d.sums = make([]uint64, chunks(bound))
	return d, nil
}

func (d *Draft) target() string { return d.cache.path(entryName(d.header.kind, d.header.key)) }

// start makes the draft's file at its full length, which is how a scan sees the reservation.
func (d *Draft) start(l *ledger) error {
	if err := refuseNewer(d.target()); err != nil {
		return err
	}
	cost := costOf(d.header.fileSize())
	if err := l.reserve(cost); err != nil {
		return err
	}
	file, err := create(l.path(draftsName, l.draftName(d.header.kind, d.header.key)), os.O_EXCL)
	if err == nil {
		if err = errors.Join(flock(file, unix.LOCK_SH|unix.LOCK_NB), d.setLength(file)); err == nil {
			d.file = file
			d.reserved, _ = statFile(file.Name())
			return nil
		}
		err = errors.Join(err, remove(file.Name()), file.Close())
	}
	l.used -= cost
	return writeError(err)
}

func (d *Draft) setLength(file *os.File) error {
	return onPath("truncate", file.Name(), func() error { return file.Truncate(d.header.fileSize()) })
}

func refuseNewer(path string) error {
	file, err := kernelOfEntry(path).open(path, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	if err := checkVersion(file, path); errors.Is(err, ErrCacheVersion) {
		return err
	}
	return nil
}

var errDraftOver = fmt.Errorf("the draft was committed or discarded: %w", os.ErrClosed)

// WriteAt implements [io.WriterAt] on the payload. Writes that run at the same time must not overlap.
func (d *Draft) WriteAt(p []byte, off int64) (int, error) {
	d.inUse.RLock()
	defer d.inUse.RUnlock()
	switch n := int64(len(p)); {
	case d.file == nil:
		return 0, errDraftOver
	case off < 0 || off > d.bound-n:
		return 0, fmt.Errorf("%d bytes at offset %d lie outside the draft's %d bytes", n, off, d.bound)
	case n == 0:
		return 0, nil
	}
	n, err := writeAt(d.file, p, d.header.payload()+off)
	wrote := extent{off, off + int64(n)}
	first := off / chunkSize
	sums := make([]uint64, chunks(off+int64(len(p)))-first)
	for at := roundUp(off, chunkSize); at+chunkSize <= wrote.end; at += chunkSize {
		sums[at/chunkSize-first] = xxh3.Hash(p[at-off:][:chunkSize])
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	copy(d.sums[first:], sums)
	d.written = cover(d.written, wrote)
	return n, writeError(err)
}

// cover adds e to extents that are in order and apart, and keeps them so.
func cover(set []extent, e extent) []extent {
	from := sort.Search(len(set), func(i int) bool { return set[i].end >= e.start })
	to := from
	for ; to < len(set) && set[to].start <= e.end; to++ {
		e = extent{min(e.start, set[to].start), max(e.end, set[to].end)}
	}
	return slices.Replace(set, from, to, e)
}

// Written returns the offset of the first byte that no write has reached.
func (d *Draft) Written() int64 {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.written) == 0 || d.written[0].start > 0 {
		return 0
	}
	return d.written[0].end
}

// Close discards the draft, unless it was committed.
func (d *Draft) Close() error {
	d.inUse.Lock()
	defer d.inUse.Unlock()
	if d.file == nil {
		return nil
	}
	return d.discard()
}

func (d *Draft) discard() error {
	defer d.closeFile()
	ctx, cancel := context.WithTimeoutCause(context.Background(), briefPatience, errNeedless)
	defer cancel()
	err := d.cache.withLedger(ctx, func(l *ledger) error { return l.unlink(d.reserved) })
	if errors.Is(err, errNeedless) || errors.Is(err, errLedgerStuck) {
		err = writeError(remove(d.file.Name())) // which leaves the count too high, as a crash does
	}
	if absent(err) {
		return nil
	}
	return err
}

func (d *Draft) closeFile() {
	letGo(int(d.file.Fd()))
	d.file.Close() // it is either synced or unwanted
	d.file = nil
}
