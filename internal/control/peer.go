package control

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/text"
)

// Peer is the process at the other end, as the kernel saw it when it connected.
type Peer struct {
	PID  int // zero if it is outside this process's PID namespace
	UID  int
	GIDs []int // the primary group first
}

func peerOf(socket *net.UnixConn) (peer Peer, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return peer, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		var cred *unix.Ucred
		if cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			peer = Peer{PID: int(cred.Pid), UID: int(cred.Uid), GIDs: append([]int{int(cred.Gid)}, otherGroups(fd)...)}
		}
	})
	if controlErr != nil {
		return peer, controlErr
	}
	return peer, err
}

// otherGroups returns none on a kernel without SO_PEERGROUPS, for which x/sys has no wrapper.
func otherGroups(fd uintptr) (gids []int) {
	groups := make([]uint32, 64)
	for {
		size := uint32(4 * len(groups))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		switch {
		case errno == unix.ERANGE && int(size/4) > len(groups):
			groups = make([]uint32, size/4)
		case errno != 0:
			return nil
		default:
			for _, gid := range groups[:size/4] {
				gids = append(gids, int(gid))
			}
			return gids
		}
	}
}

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

// Gone returns a channel that closes when the peer can no longer be using what it
// was lent. It takes lifeline over, and watches until ctx ends.
//
// That is when its process has ended, since the kernel has then closed its files,
// a GPU's among them. It is also when the other end of the lifeline, a pipe, has
// closed: at once if the process cannot be watched, and else after patience.
func (p Peer) Gone(ctx context.Context, lifeline *os.File, patience time.Duration) <-chan struct{} {
	var exited <-chan struct{}
	if p.PID != 0 && p.PID != os.Getpid() {
		if fd, err := unix.PidfdOpen(p.PID, 0); err == nil {
			exited = readable(ctx, fd)
		}
	}
	var cut <-chan struct{}
	if fd, err := unix.FcntlInt(lifeline.Fd(), unix.F_DUPFD_CLOEXEC, 0); err == nil {
		cut = readable(ctx, fd)
	}
	lifeline.Close()
	if exited == nil {
		patience = 0
	}
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		for expired := (<-chan time.Time)(nil); ; {
			select {
			case <-cut:
				cut, expired = nil, time.After(patience)
				continue
			case <-expired:
			case <-exited:
			case <-ctx.Done():
			}
			return
		}
	}()
	return gone
}

// readable returns a channel that closes when fd can be read, and closes fd when ctx ends.
func readable(ctx context.Context, fd int) <-chan struct{} {
	_ = unix.SetNonblock(fd, true) // for Go's poller; without it, Read below fails
	file, ready := os.NewFile(uintptr(fd), "peer"), make(chan struct{})
	context.AfterFunc(ctx, func() { file.Close() })
	go func() {
		raw, err := file.SyscallConn()
		if err == nil {
			err = raw.Read(func(fd uintptr) bool {
				n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
				return n > 0
			})
		}
		if err == nil {
			close(ready)
		}
	}()
	return ready
}
