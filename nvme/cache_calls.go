package nvme

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/diskfault"
)

// onPath makes one of the cache folder's calls, uninterrupted. Its error names the path.
func onPath(op, path string, call func() error) error {
	_, err := uninterrupted(func() (struct{}, error) {
		if err := diskfault.Check(op, path); err != nil {
			return struct{}{}, err
		}
		return struct{}{}, call()
	})
	if errno, bare := err.(unix.Errno); bare { //nolint:errorlint // package os has named the path in the others
		return &os.PathError{Op: op, Path: path, Err: errno}
	}
	return err
}

func readAt(file *os.File, p []byte, off int64) error {
	return onPath("read", file.Name(), func() error {
		_, err := file.ReadAt(p, off)
		return err
	})
}

func writeAt(file *os.File, p []byte, off int64) (n int, err error) {
	err = onPath("write", file.Name(), func() (err error) {
		n, err = file.WriteAt(p, off)
		return err
	})
	return n, err
}

func create(path string, flag int) (file *os.File, err error) {
	err = onPath("create", path, func() (err error) {
		file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE|flag, 0o666)
		return err
	})
	return file, err
}

func flock(file *os.File, how int) error {
	return onPath("flock", file.Name(), func() error { return unix.Flock(int(file.Fd()), how) })
}

func remove(path string) error {
	return onPath("remove", path, func() error { return os.Remove(path) })
}
