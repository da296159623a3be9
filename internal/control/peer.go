package control

import (
	"context"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/text"
)

// String names the peer for an operator.
func (p Peer) String() string {
	if p.PID == 0 {
		return fmt.Sprintf("a process of user %d", p.UID)
	}
	command, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", p.PID))
	if err != nil {
		return fmt.Sprintf("pid %d", p.PID)
	}
	return fmt.Sprintf("pid %d (%s)", p.PID, text.Safe(strings.TrimSpace(string(command))))
}

// Exited returns a channel that closes when the peer's process has ended, and the
// kernel has closed its files, a GPU's among them. It watches until ctx ends. It
// returns nil for a process that cannot be watched: this one, or one in another PID namespace.
func (p Peer) Exited(ctx context.Context) <-chan struct{} {
	if p.PID == 0 || p.PID == os.Getpid() {
		return nil
	}
	fd, err := unix.PidfdOpen(p.PID, 0)
	if err != nil {
		return nil
	}
	_ = unix.SetNonblock(fd, true) // for Go's poller, whose Read below then fails if this did
	file := os.NewFile(uintptr(fd), "pidfd")
	raw, err := file.SyscallConn()
	if err != nil {
		file.Close()
		return nil
	}
	exited := make(chan struct{})
	context.AfterFunc(ctx, func() { file.Close() })
	go func() {
		err := raw.Read(func(fd uintptr) bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n > 0
		})
		if err == nil {
			close(exited)
		}
	}()
	return exited
}
