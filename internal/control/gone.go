package control

import (
	"context"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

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
