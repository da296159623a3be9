package nvme

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Lock waits until nobody else, in any process, holds the lock of a key. It is
// for making an entry once: lock, try Open again, and only then Create. No
// other method needs it or waits for it.
func (c *Cache) Lock(ctx context.Context, kind, key string) (unlock func(), err error) {
	return c.lockKey(ctx, kind, key, func() error { return nil })
}

func (c *Cache) lockKey(ctx context.Context, kind, key string, giveUp func() error) (unlock func(), err error) {
	hash := keyHash(kind, key)
	file, err := c.lockByte(ctx, 1+int64(le.Uint64(hash[:])>>2), describeKind(kind), giveUp)
	if err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { unlockBytes(file) }), nil
}

func describeKind(kind string) string { return "the " + kind + " entry that it is making" }

var errLedgerStuck = errors.New("another process holds its lock")

// lockLedger is called with c.turn held.
func (c *Cache) lockLedger(ctx context.Context) (*os.File, error) {
	file, err := c.lockByte(ctx, 0, "its lock on "+ledgerName, func() error {
		if c.ledgerHolder.stillFor(lastWrite(c.Dir(), c.path(ledgerName))) <= c.patience {
			return nil
		}
		return fmt.Errorf("%w: %w, and has made no progress for %s; resume or end it (`fuser %s` names it), or %s",
			ErrCacheUnwritable, errLedgerStuck, c.patience, c.path(ledgerName), chooseFolder)
	})
	if err == nil {
		c.ledgerHolder = vigil{}
	}
	return file, err
}

// lockByte opens the ledger's file and locks one byte, which need not exist.
// Byte 0 stands for the ledger and the others for keys, so that locks leave no files behind.
func (c *Cache) lockByte(ctx context.Context, at int64, what string, giveUp func() error) (*os.File, error) {
	var file *os.File
	if err := despiteDeletion(func() (err error) {
		file, err = c.openLedger()
		return err
	}); err != nil {
		return nil, writeError(err)
	}
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}
	err := c.await(ctx, what, func() error {
		return writeError(onPath("lock", file.Name(), func() error { return unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &lock) }))
	}, giveUp)
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// openLedger makes the folder if need be.
func (c *Cache) openLedger() (*os.File, error) {
	if c.homeless != nil {
		return nil, c.homeless
	}
	if err := onPath("mkdir", c.Dir(), func() error { return os.MkdirAll(c.path(draftsName), 0o777) }); err != nil {
		return nil, err
	}
	// The ledger and the drafts may be writable in a folder that is not.
	if err := onPath("access", c.Dir(), func() error { return unix.Faccessat(unix.AT_FDCWD, c.Dir(), unix.W_OK, unix.AT_EACCESS) }); err != nil {
		return nil, err
	}
	return create(c.path(ledgerName), unix.O_NOFOLLOW)
}

// unlockBytes does not leave unlocking to Close, since a forked child may share the descriptor.
func unlockBytes(file *os.File) {
	_ = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
	file.Close()
}

// hold keeps f from eviction until it is let go. If an evictor was stopped with
// f in its hands, f stays unheld: that can cost it its name, but not its bytes.
func (c *Cache) hold(ctx context.Context, f *File) error {
	const what = "its lock on an entry"
	began, inode := time.Now(), f.watch.opened.inode
	err := c.await(ctx, what, func() error { return flock(f.file, unix.LOCK_SH|unix.LOCK_NB) }, func() error {
		if time.Since(began) < briefPatience && c.stuckEntry.Load() != inode {
			return nil
		}
		c.stuckEntry.Store(inode)
		c.mention(goingOn, what)
		return errNeedless
	})
	if errors.Is(err, errNeedless) {
		return nil
	}
	return err
}

// letGo is to a flock what unlockBytes is to a byte's lock.
func letGo(fd int) { _ = unix.Flock(fd, unix.LOCK_UN) }

// ifIdle runs do while nobody else has the file at path open. It reports whether it did, and do agreed.
func ifIdle(path string, do func(*os.File) bool) bool {
	// NFS grants an exclusive lock only on a file that is open for writing.
	file, err := kernelOfEntry(path).open(path, unix.O_NOFOLLOW|os.O_RDWR)
	if err != nil {
		if file, err = kernelOfEntry(path).open(path, unix.O_NOFOLLOW); err != nil {
			return false
		}
	}
	defer file.Close()
	if flock(file, unix.LOCK_EX|unix.LOCK_NB) != nil {
		return false
	}
	defer letGo(int(file.Fd()))
	return do(file)
}
