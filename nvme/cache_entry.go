package nvme

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Entry is an open entry of a [Cache], which no process evicts until Close. It
// reads as a [File] of its payload does, and is safe for concurrent use.
type Entry struct {
	cache   *Cache
	file    *File
	header  *header
	sums    []byte
	damaged atomic.Pointer[error]
	release sync.Once
}

// Open opens an entry, and notes that it was used. One that has been written to
// since its commit is checked whole first. A damaged one is removed, and is
// both an [ErrNoEntry] and an [ErrDamaged].
func (c *Cache) Open(ctx context.Context, kind, key string) (*Entry, error) {
	if c.homeless != nil {
		return nil, fmt.Errorf("%w: there is no cache folder: %w", ErrNoEntry, c.homeless)
	}
	e, err := c.openEntry(ctx, c.path(entryName(kind, key)))
	if err == nil {
		if err = e.checkIfTouched(ctx); err == nil {
			return e, nil
		}
		e.Close()
	}
	if errors.Is(err, ErrDamaged) {
		return nil, fmt.Errorf("%w: %w", ErrNoEntry, err)
	}
	return nil, err
}

// openEntry checks all but the payload.
func (c *Cache) openEntry(ctx context.Context, path string) (*Entry, error) {
	file, err := c.openHeld(ctx, path)
	if err != nil {
		return nil, err
	}
	e := &Entry{cache: c, file: file}
	if e.header, err = readHeader(file, path, file.Size()); err == nil {
		e.sums, err = e.header.readTable(file)
	}
	if err == nil && entryName(e.header.kind, e.header.key) != filepath.Base(path) {
		err = damage("it holds another key")
	}
	if err != nil {
		defer e.Close()
		return nil, e.fail(err)
	}
	return e, nil
}

func (c *Cache) openHeld(ctx context.Context, path string) (*File, error) {
	for ctx.Err() == nil {
		file, err := open(kernelOfEntry(path), path, c.opts.Mode, c.counters)
		if absent(err) {
			return nil, fmt.Errorf("%w in %s", ErrNoEntry, c.opts.Dir)
		} else if err != nil {
			return nil, fmt.Errorf("%w; make it readable, or %s", err, chooseFolder)
		}
		if err := c.hold(ctx, file); err != nil {
			return nil, errors.Join(err, file.Close())
		}
		if now, err := identify(file.sys, file.fd); err != nil || now.links > 0 {
			return file, nil
		}
		file.Close() // it was evicted or replaced before we held it
	}
	return nil, context.Cause(ctx)
}

// checkIfTouched verifies the payload unless the file's times vouch for it.
// A write moves the mtime off the stamp. Restoring the mtime moves the ctime
// past the atime, which noteUse leaves equal.
func (e *Entry) checkIfTouched(ctx context.Context) error {
	st, err := uninterrupted(func() (unix.Stat_t, error) { return linux{e.Name()}.fstat(e.file.fd) })
	if err != nil {
		return e.file.readError(err)
	}
	mtime := unix.Timespec{Nsec: unix.UTIME_OMIT}
	if stamp := (unix.Timespec{Sec: e.header.Stamp}); st.Mtim != stamp || st.Ctim.Nano() > st.Atim.Nano() {
		if err := e.verify(ctx, func(int64) {}); err != nil {
			return err
		}
		mtime = stamp
	}
	e.noteUse(mtime)
	return nil
}

// noteUse sets the atime, which orders eviction. Only the file's owner can, on a writable disk.
func (e *Entry) noteUse(mtime unix.Timespec) {
	times := [2]unix.Timespec{{Nsec: unix.UTIME_NOW}, mtime}
	_, _, _ = unix.Syscall6(unix.SYS_UTIMENSAT, uintptr(e.file.fd), 0, uintptr(unsafe.Pointer(&times)), 0, 0, 0)
}

// fail removes the entry if err shows it to be damaged.
func (e *Entry) fail(err error) error {
	if err = asDamage(err); !isDamage(err) {
		return err
	}
	outcome := "it has been removed, so make it again"
	if e.Remove() != nil {
		outcome = "delete it and make it again"
	}
	err = fmt.Errorf("%w %s: %w; %s", ErrDamaged, e.Name(), err, outcome)
	e.damaged.Store(&err)
	return err
}

// Remove takes the entry out of the folder. Those who have it open keep its bytes.
func (e *Entry) Remove() error {
	id := e.file.watch.opened
	return e.cache.withLedger(context.Background(), func(l *ledger) error {
		return l.unlink(cacheFile{path: e.Name(), inode: id.inode, cost: costOf(id.size)})
	})
}

// Name returns the path of the entry's file.
func (e *Entry) Name() string { return e.file.Name() }

// Size returns the length of the payload.
func (e *Entry) Size() int64 { return e.header.Size }

// Version names the payload by its length and checksums.
func (e *Entry) Version() string { return fmt.Sprintf("%x-%x", e.header.Size, e.header.TableSum) }

// Close waits for reads in progress and lets the entry be evicted. A later Close does nothing.
func (e *Entry) Close() error {
	e.release.Do(func() { letGo(e.file.fd) })
	return e.file.Close()
}

// entryKernel suits a File to an entry, whose times record its use and whose checksums vouch for its bytes.
type entryKernel struct{ linux }

func kernelOfEntry(path string) entryKernel { return entryKernel{linux{path}} }

// open keeps reads from counting as uses. Only the file's owner may ask for that.
func (k entryKernel) open(path string, flag int) (*os.File, error) {
	file, err := k.linux.open(path, flag|unix.O_NOATIME)
	if errors.Is(err, unix.EPERM) {
		return k.linux.open(path, flag)
	}
	return file, err
}

// fstat hides the times, so that another's use is no ErrChanged.
func (k entryKernel) fstat(fd int) (unix.Stat_t, error) {
	st, err := k.linux.fstat(fd)
	st.Mtim, st.Ctim = unix.Timespec{}, unix.Timespec{}
	return st, err
}
