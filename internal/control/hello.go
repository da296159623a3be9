package control

import (
	"fmt"
	"net"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const helloMethod = "hello"

// Versions is the range of protocol versions that one end speaks.
type Versions struct {
	Min int `json:"min_version"`
	Max int `json:"max_version"`
}

type welcome struct {
	Version int `json:"version"`
}

func (v Versions) String() string {
	if v.Min == v.Max {
		return fmt.Sprintf("version %d", v.Min)
	}
	return fmt.Sprintf("versions %d to %d", v.Min, v.Max)
}

// settle returns the newest version that both speak.
func settle(server, client Versions) (int, error) {
	version := min(server.Max, client.Max)
	if version >= max(server.Min, client.Min) {
		return version, nil
	}
	older := "client"
	if server.Max < client.Min {
		older = "server"
	}
	return 0, fmt.Errorf("%w: the server speaks %v and the client %v; upgrade the %s", ErrVersion, server, client, older)
}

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

// trust is asked by both ends, since anyone can leave a socket in a shared folder.
func (p Peer) trust() error { return checkUsers(os.Geteuid(), p.UID) }

func (p Peer) trustOrIn(group *int) error {
	if group != nil && slices.Contains(p.GIDs, *group) {
		return nil
	}
	return p.trust()
}

func checkUsers(own, other int) error {
	if other == own || other == 0 {
		return nil
	}
	return fmt.Errorf("%w: one end runs as user %d and the other as %d; run both as one user, or give the server a socket group", ErrDenied, own, other)
}
