package nvme

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/stats"
)

// Mode says which paths a File may read by.
type Mode int

const (
	// Auto copies what is cached, from a mapping or with pread, and reads the rest directly.
	Auto Mode = iota
	// NoMap is Auto with pread in place of the mapping. Auto does the same
	// while the process's SIGBUS handler is not Go's.
	NoMap
	// Buffered uses pread alone.
	Buffered
)

// File is a regular file, open for reading. It is safe for concurrent use.
type File struct {
	name     string
	mode     Mode
	counters *stats.Counters
	sys      kernel
	file     *os.File
	fd       int
	watch    watch
	direct   directFile

	spareCores bool

	// These are set by the first Read, so a file that is opened for its header
	// alone pays for none of them.
	prepared sync.Once
	mapping  mmap.MMap // nil if there is none
	mayFault bool      // bytes may be copied from the mapping
	probe    probe

	// inUse is held shared by every read, and exclusively by Close.
	inUse  sync.RWMutex
	closed bool
}

// Open opens the regular file at path, following links. Reads are counted in c.
func Open(path string, mode Mode, c *stats.Counters) (*File, error) {
	return open(linux{path}, path, mode, c)
}

func open(sys kernel, path string, mode Mode, c *stats.Counters) (*File, error) {
	if mode < Auto || mode > Buffered {
		return nil, fmt.Errorf("open %s: unknown read mode %d: use Auto, NoMap or Buffered", path, mode)
	}
	file, id, err := openRegular(sys, path, 0)
	if err != nil {
		return nil, err
	}
	f := &File{name: path, mode: mode, counters: c, sys: sys, file: file, fd: int(file.Fd()), spareCores: hasCoresToSpare()}
	f.watch.start(id)
	// Readahead would pull into the page cache what direct reads fetch faster.
	f.advise(0, 0, unix.FADV_RANDOM)
	return f, nil
}

func openRegular(sys kernel, path string, flag int) (*os.File, identity, error) {
	file, err := sys.open(path, flag)
	if err != nil {
		return nil, identity{}, err
	}
	id, err := identify(sys, int(file.Fd()))
	if err == nil && !id.regular {
		err = errors.New("not a regular file: a folder, pipe or device cannot be read as weights")
	}
	if err != nil {
		return nil, identity{}, errors.Join(&os.PathError{Op: "open", Path: path, Err: err}, file.Close())
	}
	return file, id, nil
}

// prepare maps the file and finds out how to ask what is cached. Whatever
// fails here only leaves a slower path.
func (f *File) prepare() {
	if f.mode == Buffered {
		f.advise(0, 0, unix.FADV_NORMAL)
		return
	}
	if m, err := f.sys.mmap(f.file, 0, f.Size()); err == nil {
		f.mapping = m
	}
	magic, err := uninterrupted(func() (uint32, error) { return f.sys.filesystem(f.fd) })
	f.mayFault = f.mode == Auto && f.mapping != nil && err == nil && !overNetwork(magic)
	f.probe = f.chooseProbe(magic)
}

// advise gives the kernel a hint, which it is free to refuse.
func (f *File) advise(off, n int64, advice int) {
	_ = f.sys.fadvise(f.fd, off, n, advice)
}

// Name returns the path that was passed to Open.
func (f *File) Name() string { return f.name }

// Size returns the file's length when it was opened.
func (f *File) Size() int64 { return f.watch.opened.size }

// Version names the file's contents as they were opened, by device, inode,
// size and times. All symbolic links to one file give the same version.
func (f *File) Version() string { return f.watch.opened.version() }

// ReadAt implements [io.ReaderAt], for headers. It is not counted, and leaves
// the rest of a cold file cold.
func (f *File) ReadAt(p []byte, off int64) (int, error) {
	f.inUse.RLock()
	defer f.inUse.RUnlock()
	if f.closed {
		return 0, f.readError(os.ErrClosed)
	}
	n, err := f.preadFull(p, off)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return n, io.EOF
	}
	return n, f.readError(err)
}

// Close waits for reads in progress and releases the file. Later reads fail
// with [os.ErrClosed]; a later Close does nothing.
func (f *File) Close() error {
	f.inUse.Lock()
	defer f.inUse.Unlock()
	if f.closed {
		return nil
	}
	f.closed = true
	err := errors.Join(f.direct.close(), f.file.Close())
	if f.mapping != nil {
		err = errors.Join(err, f.mapping.Unmap())
	}
	return err
}

func (f *File) readError(err error) error {
	if err == nil {
		return nil
	}
	return &os.PathError{Op: "read", Path: f.name, Err: err}
}
