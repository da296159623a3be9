package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// conn is what both ends of a connection have in common.
type conn struct {
	*net.UnixConn
	in     reader
	rights []byte // the reader's buffer for descriptors

	ctx context.Context // ends with the connection
	end context.CancelCauseFunc

	sendLimit int
	sending   sync.Mutex
}

func newConn(socket *net.UnixConn, receiveLimit, sendLimit int, stall time.Duration) *conn {
	c := &conn{UnixConn: socket, sendLimit: sendLimit, rights: make([]byte, unix.CmsgSpace(4*MaxFiles))}
	c.in = reader{src: c, limit: receiveLimit, stall: stall}
	c.ctx, c.end = context.WithCancelCause(context.Background())
	return c
}

func (c *conn) receive(p []byte) (n int, files []*os.File, err error) {
	n, rights, flags, _, err := c.ReadMsgUnix(p, c.rights) // it sets close-on-exec
	if err != nil {
		return 0, nil, err
	}
	messages, err := unix.ParseSocketControlMessage(c.rights[:rights])
	for i := range messages {
		fds, _ := unix.ParseUnixRights(&messages[i]) // other kinds hold nothing to close
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "the peer's file"))
		}
	}
	switch {
	case flags&unix.MSG_CTRUNC != 0:
		err = fmt.Errorf("%w: the receiver has no room for more open files; raise its ulimit -n", ErrLimit)
	case n == 0:
		err = io.EOF
	}
	return n, files, err
}

// send writes one frame. An error that is not ErrDisconnected leaves the connection usable.
func (c *conn) send(f frame, body any) error {
	data, err := f.encode(body, c.sendLimit)
	if err != nil {
		return err
	}
	var rights []byte
	if len(f.files) > 0 {
		fds := make([]int, len(f.files))
		for i, file := range f.files {
			fds[i] = int(file.Fd())
		}
		rights = unix.UnixRights(fds...)
		defer runtime.KeepAlive(f.files)
	}

	c.sending.Lock()
	defer c.sending.Unlock()
	_ = c.SetWriteDeadline(time.Now().Add(c.in.stall)) // on a closed socket, the write fails too
	n, _, err := c.WriteMsgUnix(data, rights, nil)
	if errors.Is(err, unix.EBADF) || errors.Is(err, unix.ETOOMANYREFS) {
		return fmt.Errorf("passing descriptors: %w", err)
	}
	if err == nil && n < len(data) {
		_, err = c.Write(data[n:])
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		c.hangUp(fmt.Errorf("the other end did not read within %v", c.in.stall))
	default: // the reader may yet find a frame that says why
		_, _ = c.CloseWrite(), c.CloseRead()
	}
	if c.ctx.Err() != nil {
		return context.Cause(c.ctx)
	}
	return fmt.Errorf("%w: %w", ErrDisconnected, err)
}

// hangUp ends the connection. The first cause is kept.
func (c *conn) hangUp(cause error) {
	c.end(fmt.Errorf("%w: %w", ErrDisconnected, cause))
	_ = c.CloseWrite() // Close alone would not reach the peer while a forked child has the descriptor
	c.Close()
}
