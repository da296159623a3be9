package nvme

import (
	"cmp"
	"context"
	"errors"
	"os"
	"regexp"
	"slices"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"
)

// ledger is the count of the folder's bytes, held under its lock.
//
// It is kept in a file, so that a reservation need not list the folder. Bytes
// are added before their file is made and subtracted after it is gone: a crash
// leaves the count too high, never too low, and the next scan corrects it.
// The count is signed with the folder's mtime, so it becomes unknown when
// someone deletes an entry without the lock.
type ledger struct {
	*Cache
	file  *os.File
	used  int64 // negative until it is known
	stuck error // why a file could not be removed
}

// ledgerCost is what the ledger's own file takes.
const ledgerCost = sector

// withLedger runs do while no other goroutine or process changes the folder.
func (c *Cache) withLedger(ctx context.Context, do func(*ledger) error) error {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	file, err := c.lockLedger(ctx)
	if err != nil {
		return err
	}
	defer unlockBytes(file)

	l := &ledger{Cache: c, file: file, used: -1}
	var record [16]byte
	if readAt(file, record[:], 0) == nil && c.sign(record[:8]) == le.Uint64(record[8:]) {
		l.used = int64(le.Uint64(record[:]))
	}
	err = do(l)
	_ = l.save() // what do added it has saved, so the count can only stay too high
	return err
}

func (l *ledger) save() error {
	record := le.AppendUint64(nil, uint64(l.used))
	_, err := writeAt(l.file, le.AppendUint64(record, l.sign(record)), 0)
	return writeError(err)
}

// sign returns the checksum of a count, for the folder as it is now.
func (c *Cache) sign(count []byte) uint64 {
	var st unix.Stat_t
	_ = unix.Stat(c.opts.Dir, &st) // a failure spoils the checksum, which costs one scan
	return xxh3.HashSeed(count, uint64(st.Mtim.Nano()))
}

// recount lists the folder, for the true count and the order of eviction.
func (l *ledger) recount() error {
	entries, drafts, err := l.scan()
	if err != nil {
		return writeError(err)
	}
	l.used, l.victims = ledgerCost+totalCost(entries)+totalCost(drafts), entries
	l.scans++
	return nil
}

// unlink removes f, unless its name has gone to another file.
func (l *ledger) unlink(f cacheFile) error {
	now, ok := statFile(f.path)
	if !ok || now.inode != f.inode {
		return nil
	}
	if err := remove(f.path); err != nil {
		l.stuck = writeError(err)
		return l.stuck
	}
	l.used -= min(f.cost, now.cost)
	return nil
}

// cacheFile is an entry or a draft, as the folder's listing has it.
type cacheFile struct {
	path     string
	inode    uint64
	cost     int64
	lastUsed int64 // its atime, in Unix nanoseconds
}

func costOf(fileSize int64) int64 { return roundUp(fileSize, sector) }

func totalCost(files []cacheFile) (total int64) {
	for _, f := range files {
		total += f.cost
	}
	return total
}

// statFile finds regular files only: anything else is foreign, whatever its name.
func statFile(path string) (cacheFile, bool) {
	var st unix.Stat_t
	if onPath("lstat", path, func() error { return unix.Lstat(path, &st) }) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return cacheFile{}, false
	}
	return cacheFile{path, st.Ino, costOf(st.Size), st.Atim.Nano()}, true
}

func (c *Cache) scan() (entries, drafts []cacheFile, err error) {
	if c.homeless != nil {
		return nil, nil, nil
	}
	entries, entriesErr := c.listFiles("", entryPattern)
	drafts, draftsErr := c.listFiles(draftsName, draftPattern)
	return entries, drafts, cmp.Or(entriesErr, draftsErr)
}

// listFiles returns the least recently used first.
func (c *Cache) listFiles(folder string, ours *regexp.Regexp) ([]cacheFile, error) {
	var listing []os.DirEntry
	err := onPath("list", c.path(folder), func() (err error) {
		listing, err = os.ReadDir(c.path(folder))
		return err
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, err
	}
	var files []cacheFile
	for _, item := range listing {
		if !ours.MatchString(item.Name()) {
			continue
		}
		if f, ok := statFile(c.path(folder, item.Name())); ok {
			files = append(files, f)
		}
	}
	slices.SortFunc(files, func(a, b cacheFile) int { return cmp.Compare(a.lastUsed, b.lastUsed) })
	return files, nil
}
