package nvme

import (
	"errors"
	"os"
	"unsafe"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/diskfault"
)

var pageSize = int64(os.Getpagesize())

// kernel is the system calls that a File makes, so that tests can fail each.
// Results come back by value: a pointer passed through an interface would
// cost an allocation on every Read.
type kernel interface {
	open(path string, flag int) (*os.File, error)
	fstat(fd int) (unix.Stat_t, error)
	filesystem(fd int) (magic uint32, err error)
	mmap(file *os.File, off, n int64) (mmap.MMap, error)
	populate(mem []byte) error
	fadvise(fd int, off, n int64, advice int) error
	cachestat(fd int, off, n int64) (pages int64, err error)
	mincore(mem []byte) (pages int64, err error)
	pread(fd int, dst []byte, off int64) (int, error)
	preadNoWait(fd int, off int64) error
	preadv(fd int, first, second []byte, off int64) (int, error)
}

// linux makes the calls for the file at path.
type linux struct{ path string }

func (k linux) open(path string, flag int) (*os.File, error) {
	if err := diskfault.Check("open", k.path); err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	// Without O_NONBLOCK, opening a FIFO waits for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|flag, 0)
	if errors.Is(err, unix.EWOULDBLOCK) { // a file server has a lease on it, and has been asked to give that up
		file, err = os.OpenFile(path, os.O_RDONLY|unix.O_NOCTTY|flag, 0)
	}
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(int(file.Fd()), false); err != nil {
		return nil, errors.Join(&os.PathError{Op: "open", Path: path, Err: err}, file.Close())
	}
	return file, nil
}

func (k linux) fstat(fd int) (st unix.Stat_t, err error) {
	if err := diskfault.Check("fstat", k.path); err != nil {
		return st, err
	}
	err = unix.Fstat(fd, &st)
	return st, err
}

func (k linux) filesystem(fd int) (uint32, error) {
	if err := diskfault.Check("fstatfs", k.path); err != nil {
		return 0, err
	}
	var fs unix.Statfs_t
	err := unix.Fstatfs(fd, &fs)
	return uint32(fs.Type), err
}

func (k linux) mmap(file *os.File, off, n int64) (mmap.MMap, error) {
	if err := diskfault.Check("mmap", k.path); err != nil {
		return nil, err
	}
	return mmap.MapRegion(file, int(n), mmap.RDONLY, 0, off)
}

func (k linux) populate(mem []byte) error {
	if err := diskfault.Check("populate", k.path); err != nil {
		return err
	}
	return unix.Madvise(mem, unix.MADV_POPULATE_READ)
}

func (linux) fadvise(fd int, off, n int64, advice int) error {
	return unix.Fadvise(fd, off, n, advice)
}

func (k linux) cachestat(fd int, off, n int64) (int64, error) {
	if err := diskfault.Check("cachestat", k.path); err != nil {
		return 0, err
	}
	var st unix.Cachestat_t
	err := unix.Cachestat(uint(fd), &unix.CachestatRange{Off: uint64(off), Len: uint64(n)}, &st, 0)
	return int64(st.Cache), err
}

func (k linux) mincore(mem []byte) (int64, error) {
	if err := diskfault.Check("mincore", k.path); err != nil {
		return 0, err
	}
	var (
		resident [1024]byte
		pages    int64
	)
	for len(mem) > 0 {
		n := min(int64(len(mem)), int64(len(resident))*pageSize)
		_, _, errno := unix.Syscall(unix.SYS_MINCORE,
			uintptr(unsafe.Pointer(&mem[0])), uintptr(n), uintptr(unsafe.Pointer(&resident)))
		if errno != 0 {
			return 0, errno
		}
		for _, b := range resident[:(n+pageSize-1)/pageSize] {
			pages += int64(b & 1)
		}
		mem = mem[n:]
	}
	return pages, nil
}

func (k linux) pread(fd int, dst []byte, off int64) (int, error) {
	if err := diskfault.Check("pread", k.path); err != nil {
		return 0, err
	}
	return unix.Pread(fd, dst, off)
}

// preadNoWait reads one byte, or fails with EAGAIN if that would need the disk.
func (linux) preadNoWait(fd int, off int64) error {
	var b [1]byte
	_, err := unix.Preadv2(fd, [][]byte{b[:]}, off, unix.RWF_NOWAIT)
	return err
}

func (k linux) preadv(fd int, first, second []byte, off int64) (int, error) {
	if err := diskfault.Check("direct", k.path); err != nil {
		return 0, err
	}
	iov := [][]byte{first, second}
	// The address of an empty segment is not aligned, so leave it out.
	if len(first) == 0 {
		iov = iov[1:]
	} else if len(second) == 0 {
		iov = iov[:1]
	}
	return unix.Preadv(fd, iov, off)
}

// uninterrupted repeats a system call for as long as a signal cuts it short.
func uninterrupted[T any](call func() (T, error)) (T, error) {
	for {
		if v, err := call(); !errors.Is(err, unix.EINTR) {
			return v, err
		}
	}
}

const lustreMagic = 0x0bd00bd0

// overNetwork reports whether a page fault on this kind of filesystem may wait
// for another machine or process.
func overNetwork(magic uint32) bool {
	switch magic {
	case unix.NFS_SUPER_MAGIC, unix.FUSE_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.V9FS_MAGIC,
		unix.SMB_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, lustreMagic:
		return true
	}
	return false
}
