package nvme

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// ErrChanged is returned by Read, from then on, once the file has been
// truncated or written to since it was opened.
var ErrChanged = errors.New("the file changed while it was in use: load it again, " +
	"and update files by renaming a new one into place")

// identity is what fstat tells of a file's contents.
type identity struct {
	device, inode uint64
	size          int64
	mtime, ctime  int64
	links         uint64
	regular       bool
}

func identify(sys kernel, fd int) (identity, error) {
	st, err := uninterrupted(func() (unix.Stat_t, error) { return sys.fstat(fd) })
	return identity{
		device:  st.Dev,
		inode:   st.Ino,
		size:    st.Size,
		mtime:   st.Mtim.Nano(),
		ctime:   st.Ctim.Nano(),
		links:   uint64(st.Nlink), //nolint:unconvert // 32 bits on arm64
		regular: st.Mode&unix.S_IFMT == unix.S_IFREG,
	}, err
}

func (id identity) version() string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", id.device, id.inode, id.size, id.mtime, id.ctime)
}

// keepsBytes reports whether a file that has gone from id to now still has the
// same contents. A writer can restore mtime but not ctime, so a new ctime is
// excused only by a link that came or went.
func (id identity) keepsBytes(now identity) bool {
	if now.size != id.size || now.mtime != id.mtime {
		return false
	}
	return now.ctime == id.ctime || now.links != id.links || now.links == 0
}

// watch notices when a file stops being the one that was opened.
type watch struct {
	opened identity

	mu       sync.Mutex               // orders changes to accepted
	accepted atomic.Pointer[identity] // the last one seen; nil once the contents changed
}

func (w *watch) start(id identity) {
	w.opened = id
	w.accepted.Store(&id)
}

func (w *watch) changed() bool { return w.accepted.Load() == nil }

func (w *watch) check(sys kernel, fd int) error {
	now, err := identify(sys, fd)
	if last := w.accepted.Load(); err == nil && last != nil && *last == now {
		return nil
	}
	return w.recheck(sys, fd)
}

// recheck looks again under the lock, so that an older look cannot replace a newer.
func (w *watch) recheck(sys kernel, fd int) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	last := w.accepted.Load()
	if last == nil {
		return ErrChanged
	}
	now, err := identify(sys, fd)
	if err != nil {
		return fmt.Errorf("checking that the file is unchanged: %w", err)
	}
	if !last.keepsBytes(now) {
		w.accepted.Store(nil)
		return ErrChanged
	}
	w.accepted.Store(&now)
	return nil
}
