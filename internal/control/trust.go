package control

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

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

func (c *Client) checkServer() (err error) {
	if c.Server, err = peerOf(c.conn.UnixConn); err != nil {
		return err
	}
	if err := c.Server.trust(); err != nil && os.Geteuid() != 0 && !c.invited() {
		return err
	}
	return nil
}

// invited reports whether the server's user opened the socket to a group of ours.
// Only a member can give a file that group, so a stranger's socket does not pass.
func (c *Client) invited() bool {
	var st unix.Stat_t
	if unix.Stat(c.path, &st) != nil || int(st.Uid) != c.Server.UID || st.Mode&0o777 != 0o660 {
		return false
	}
	groups, _ := os.Getgroups()
	return slices.Contains(c.Server.GIDs, int(st.Gid)) && slices.Contains(append(groups, os.Getegid()), int(st.Gid))
}
