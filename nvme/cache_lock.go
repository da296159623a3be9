package nvme

import (
	"context"
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Lock waits until nobody else, in any process, holds the lock of a key. It is
// for making an entry once: lock, try Open again, and only then Create. No
// other method needs it or waits for it.
func (c *Cache) Lock(ctx context.Context, kind, key string) (unlock func(), err error) {
	hash := keyHash(kind, key)
	file, err := c.lockByte(ctx, 1+int64(le.Uint64(hash[:])>>2))
	if err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { unlockBytes(file) }), nil
}

// lockByte opens the ledger's file and locks one byte, which need not exist.
// Byte 0 stands for the ledger and the others for keys, so that locks leave no files behind.
func (c *Cache) lockByte(ctx context.Context, at int64) (*os.File, error) {
	if c.homeless != nil {
		return nil, writeError(c.homeless)
	}
	if err := onPath("mkdir", c.Dir(), func() error { return os.MkdirAll(c.path(draftsName), 0o777) }); err != nil {
		return nil, writeError(err)
	}
	// The ledger and the drafts may be writable in a folder that is not.
	if err := onPath("access", c.Dir(), func() error { return unix.Faccessat(unix.AT_FDCWD, c.Dir(), unix.W_OK, unix.AT_EACCESS) }); err != nil {
		return nil, writeError(err)
	}
	file, err := create(c.path(ledgerName), unix.O_NOFOLLOW)
	if err != nil {
		return nil, writeError(err)
	}
	fd, lock := file.Fd(), unix.Flock_t{Type: unix.F_WRLCK, Start: at, Len: 1}
	take := func(how int) error {
		return onPath("lock", file.Name(), func() error { return unix.FcntlFlock(fd, how, &lock) })
	}
	err = await(ctx, file.Close, func() error { return take(unix.F_OFD_SETLK) }, func() error { return take(unix.F_OFD_SETLKW) })
	if err != nil && ctx.Err() == nil {
		err = writeError(err)
	}
	return file, err
}

// unlockBytes does not leave unlocking to Close, since a forked child may share the descriptor.
func unlockBytes(file *os.File) {
	_ = unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK})
	file.Close()
}

// hold keeps f from eviction until it is let go. If hold fails, it closes f.
func hold(ctx context.Context, f *File) error {
	return await(ctx, f.Close,
		func() error { return flock(f.file, unix.LOCK_SH|unix.LOCK_NB) },
		func() error { return flock(f.file, unix.LOCK_SH) })
}

// letGo is to a flock what unlockBytes is to a byte's lock.
func letGo(fd int) { _ = unix.Flock(fd, unix.LOCK_UN) }

// await takes a lock, and closes its file if it cannot. The kernel's wait
// cannot be cancelled, so a goroutine does it, and may outlast the call.
func await(ctx context.Context, closeFile, try, wait func() error) error {
	if err := try(); err == nil {
		return nil
	}
	taken := make(chan error)
	go func() {
		err := wait()
		select {
		case taken <- err:
		case <-ctx.Done():
			_ = closeFile() // nobody is left to tell
		}
	}()
	select {
	case err := <-taken:
		if err != nil {
			return errors.Join(err, closeFile())
		}
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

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
