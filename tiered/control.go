package tiered

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/vram"
)

const socketName = "tierstore.sock"

// DefaultSocket returns where tierctl looks for a store: $TIERSTORE_SOCKET, else
// tierstore.sock in $XDG_RUNTIME_DIR, else in a private folder under [os.TempDir].
func DefaultSocket() string {
	if path := os.Getenv("TIERSTORE_SOCKET"); path != "" {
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

// errorCodes carry the sentinels across the socket.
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
	{Name: "device_lost", Err: ErrDeviceLost},
	{Name: "no_device", Err: ErrNoDevice},
	{Name: "out_of_memory", Err: ErrOutOfMemory},
	{Name: "no_file", Err: fs.ErrNotExist},
}

func tooLargeDetail(err error) any {
	e, ok := errors.AsType[*TooLargeError](err)
	if !ok {
		return nil
	}
	return map[string]any{"tier": e.Tier, "budget_bytes": e.Budget, "needed_bytes": e.Needed}
}

// session is what the store keeps for one connection.
type session struct {
	trace    remoteTrace
	borrower atomic.Pointer[borrower]
}

func sessionOf(c *control.Session) *session { return c.Value.(*session) }

func (s *Store) listen(path string) (err error) {
	if dir := filepath.Dir(path); dir == privateFolder() {
		if err := makePrivate(dir); err != nil {
			return err
		}
	}
	service := control.Service{
		Versions: wire.Versions, Codes: errorCodes, Logger: s.opts.Logger,
		Methods: map[string]control.Method{
			wire.Stats:      control.Handle(s.serveStats),
			wire.Status:     func(context.Context, *control.Session, *control.Message) (any, error) { return s.Status(), nil },
			wire.Load:       control.Handle(s.serveLoad),
			wire.Unload:     control.Handle(s.serveUnload),
			wire.Warm:       s.onModel((*Model).warm),
			wire.Pin:        s.onModel((*Model).Pin),
			wire.Unpin:      s.onModel(func(m *Model, _ context.Context, groups ...string) error { return m.Unpin(groups...) }),
			wire.Sleep:      control.Handle(s.serveSleep),
			wire.Wake:       s.onModel(func(m *Model, ctx context.Context, _ ...string) error { return m.Wake(ctx) }),
			wire.Budget:     control.Handle(s.serveBudget),
			wire.StartTrace: s.serveStartTrace,
			wire.StopTrace:  serveStopTrace,
		},
		Open: func(c *control.Session) { c.Value = new(session) },
		Close: func(c *control.Session) {
			if err := sessionOf(c).trace.end(); err != nil {
				s.opts.Logger.Warn("ending the trace of a client that has gone", "error", err)
			}
		},
	}
	s.addLending(&service)
	if s.opts.SocketGroup != "" {
		if service.Group, err = lookUpGroup(s.opts.SocketGroup); err != nil {
			return err
		}
	}
	s.control, err = control.Listen(path, service)
	return err
}

func lookUpGroup(name string) (*int, error) {
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	gid, err := strconv.Atoi(name)
	if err != nil || gid < 0 {
		return nil, fmt.Errorf("%w: there is no group %s for the socket; give a name from /etc/group, or a number", ErrArgument, quote(name))
	}
	return &gid, nil
}
