// Package share has what a store's server and its clients must agree on, beyond package wire:
// where the socket is, and how errors cross it.
package share

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/tierstore/tierstore/internal/home"
)

const socketName = "tierstore.sock"

// DefaultSocket returns where tierctl looks for a store: $TIERSTORE_SOCKET, else
// tierstore.sock in $XDG_RUNTIME_DIR, else in a private folder under [os.TempDir].
func DefaultSocket() string {
	if path := os.Getenv("TIERSTORE_SOCKET"); path != "" {
		path, _ = home.Expand(path) // without a home folder, the socket's own error shows the ~
		return path
	}
	if dir := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(dir) {
		return filepath.Join(dir, socketName)
	}
	return filepath.Join(privateFolder(), socketName)
}

// Prepare makes the socket's folder, if that is the private one.
func Prepare(socket string) error {
	if dir := filepath.Dir(socket); dir == privateFolder() {
		return makePrivate(dir)
	}
	return nil
}

func privateFolder() string {
	return filepath.Join(os.TempDir(), "tierstore-"+strconv.Itoa(os.Geteuid()))
}

// makePrivate refuses a folder that another user made first, or can write to.
func makePrivate(dir string) error {
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if !info.IsDir() || info.Mode().Perm()&0o077 != 0 || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return fmt.Errorf("%s is not a private folder of this user's; remove it, or set TIERSTORE_SOCKET", dir)
	}
	return nil
}
