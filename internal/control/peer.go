package control

import (
	"fmt"
	"net"
	"os"
	"strings"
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
