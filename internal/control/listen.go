package control

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/nofork"
	"github.com/tierstore/tierstore/internal/output"
)

// maxPath is what a sockaddr_un holds besides the closing zero.
const maxPath = len(unix.RawSockaddrUnix{}.Path) - 1

// socketPath makes path absolute, so that it outlasts a change of folder and is never an abstract address.
func socketPath(path string) (string, error) {
	if path == "" || strings.ContainsRune(path, 0) {
		return "", fmt.Errorf("%q is no path for a socket", path)
	}
	path, err := filepath.Abs(path)
	if err == nil && len(path) > maxPath {
		err = fmt.Errorf("the socket's path %s has %d bytes, and Linux allows %d; choose a shorter one", path, len(path), maxPath)
	}
	return path, err
}

// socketFile is a listener, and the file that it made.
type socketFile struct {
	*net.UnixListener
	path string
	made fs.FileInfo
}

func claim(path string) (*socketFile, error) {
	path, err := socketPath(path)
	if err != nil {
		return nil, err
	}
	unlock, err := lockPath(path)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := removeStale(path); err != nil {
		return nil, err
	}
	file, err := bind(path)
	if err != nil {
		return nil, fmt.Errorf("making the socket %s: %w", path, err)
	}
	return file, nil
}

var lockFile = output.Kind{Name: "a lock file"}

// lockPath keeps two servers from both finding a file stale, and one from removing the other's new socket.
// Since unlock removes the file, a child that was forked meanwhile holds a lock that nobody asks for.
func lockPath(path string) (unlock func(), err error) {
	name := filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+".lock")
	if err := lockFile.Check(name); errors.Is(err, output.ErrForeign) { // unlock removes it
		return nil, fmt.Errorf("making the socket %s: %w", path, err)
	}
	for {
		lock, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
		if err != nil {
			return nil, fmt.Errorf("making the socket %s: %w; choose a folder that exists and that you can write to", path, errors.Unwrap(err))
		}
		held, err := lock.Stat()
		if err == nil {
			err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		}
		if err == nil && isAt(held, name) {
			return func() {
				os.Remove(name)
				lock.Close()
			}, nil
		}
		lock.Close()
		switch {
		case errors.Is(err, unix.EWOULDBLOCK):
			return nil, inUse(path)
		case err != nil:
			return nil, fmt.Errorf("locking %s: %w", name, err)
		}
	}
}

func isAt(file fs.FileInfo, path string) bool {
	now, err := os.Lstat(path)
	return err == nil && os.SameFile(file, now)
}

func inUse(path string) error {
	return fmt.Errorf("the socket %s is %w by another server; stop that one, or choose another path", path, ErrInUse)
}

func removeStale(path string) error {
	switch info, err := os.Lstat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%s exists and is not a socket; remove it, or choose another path", path)
	}
	switch probe, err := net.Dial("unix", path); {
	case err == nil:
		probe.Close()
		return inUse(path)
	case errors.Is(err, unix.ENOENT):
		return nil
	case errors.Is(err, unix.ECONNREFUSED):
		return os.Remove(path)
	default: // a full backlog, another user's, or another kind of socket
		return fmt.Errorf("%w (%w)", inUse(path), err)
	}
}

// bind needs no umask, which is the whole process's. Linux gives the file the
// socket's own mode, and in any case nobody can connect before listen.
func bind(path string) (*socketFile, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	nofork.Descriptor(fd)
	socket := os.NewFile(uintptr(fd), path)
	defer socket.Close()
	_ = socket.Chmod(0o600) // a sandbox may refuse
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: path}); err != nil {
		return nil, err
	}
	made, err := os.Lstat(path)
	if err == nil && made.Mode().Perm() != 0o600 {
		err = os.Chmod(path, 0o600)
	}
	if err == nil {
		err = unix.Listen(fd, unix.SOMAXCONN)
	}
	var listener net.Listener
	if err == nil {
		listener, err = net.FileListener(socket)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	file := &socketFile{listener.(*net.UnixListener), path, made}
	nofork.Conn(file) // or a worker that outlives this process would keep the next server out
	return file, nil
}

// AcceptUnix keeps the connection from forked children, so that the client sees this process end.
func (s *socketFile) AcceptUnix() (*net.UnixConn, error) {
	socket, err := s.UnixListener.AcceptUnix()
	if err == nil {
		nofork.Conn(socket)
	}
	return socket, err
}

// Close removes the file first: while the listener lives, no other server replaces it.
func (s *socketFile) Close() (err error) {
	if isAt(s.made, s.path) {
		err = os.Remove(s.path)
	}
	return errors.Join(err, s.UnixListener.Close())
}
