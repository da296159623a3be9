package tiered

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/home"
	"github.com/tierstore/tierstore/vram"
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

// errorCodes carry the sentinels across the socket. The first that matches an error names it.
var errorCodes = control.Codes{
	{Name: "device_lost", Err: ErrDeviceLost},
	{Name: "not_found", Err: ErrNotFound},
	{Name: "argument", Err: ErrArgument},
	{Name: "closed", Err: ErrClosed},
	{Name: "released", Err: ErrReleased},
	{Name: "too_large", Err: ErrTooLarge, Detail: tooLargeDetail},
	{Name: "busy", Err: ErrBusy},
	{Name: "leased", Err: ErrLeased},
	{Name: "damaged", Err: ErrDamaged},
	{Name: "cache_full", Err: ErrCacheFull},
	{Name: "cache_unwritable", Err: ErrCacheUnwritable},
	{Name: "cache_version", Err: ErrCacheVersion},
	{Name: "changed", Err: ErrChanged},
	{Name: "invalid_checkpoint", Err: ErrInvalidCheckpoint},
	{Name: "still_lent", Err: vram.ErrStillLent},
	{Name: "no_device", Err: ErrNoDevice},
	{Name: "out_of_memory", Err: ErrOutOfMemory},
	{Name: "no_file", Err: fs.ErrNotExist},
	{Name: "origin", Err: ErrOrigin},
}

func tooLargeDetail(err error) any {
	e, ok := errors.AsType[*TooLargeError](err)
	if !ok {
		return nil
	}
	return map[string]any{"tier": e.Tier, "budget_bytes": e.Budget, "needed_bytes": e.Needed}
}
