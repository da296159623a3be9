package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/tierstore/tierstore/internal/nofork"
)

// cancelGrace is how long a cancelled call waits to hear whether it took effect.
const cancelGrace = time.Second

// Dialer says how to talk to a server.
type Dialer struct {
	Versions Versions
	Codes    Codes
	// Notices run on the connection's reader, so they must not wait, nor call
	// Call or Close. A notice that is not here is ignored.
	Notices map[string]func(*Message)
	Limits  Limits
	// Logger hears of a server that has stopped answering. The default is [slog.Default].
	Logger *slog.Logger
}

// Client is one connection to a server. It is safe for concurrent use.
type Client struct {
	Server  Peer
	Version int

	dialer  Dialer
	path    string // as dialled: in a container, the server may know the socket by another
	conn    *conn
	stopped chan struct{} // the reader has

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan *frame
}

// Dial connects to the server at path, and settles the version.
func (d Dialer) Dial(ctx context.Context, path string) (*Client, error) {
	path, err := socketPath(path)
	if err != nil {
		return nil, err
	}
	socket, err := new(net.Dialer).DialContext(ctx, "unix", path)
	switch {
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.ENOTDIR):
		return nil, fmt.Errorf("%w at %s", ErrNoServer, path)
	case errors.Is(err, unix.EACCES):
		return nil, fmt.Errorf("%w to %s; run as the server's user", ErrDenied, path)
	case err != nil:
		return nil, err
	}
	nofork.Conn(socket.(*net.UnixConn))
	d.Limits, d.Logger = d.Limits.orDefaults(), cmp.Or(d.Logger, slog.Default())
	c := &Client{
		dialer: d, path: path, stopped: make(chan struct{}), waiting: map[uint64]chan *frame{},
		conn: newConn(socket.(*net.UnixConn), d.Limits.Answer, d.Limits.Request, d.Limits.Stall),
	}
	// Before the reader starts, since it closes the socket as soon as a refusal comes.
	if err := c.checkServer(); err != nil {
		c.conn.hangUp(err)
		return nil, fmt.Errorf("connecting to %s: %w", path, err)
	}
	go c.read()
	if err := c.greet(ctx); err != nil {
		c.Close()
		if refusal, ok := errors.AsType[*Error](err); ok {
			err = refusal
		}
		return nil, fmt.Errorf("connecting to %s: %w", path, err)
	}
	return c, nil
}

func (c *Client) greet(ctx context.Context) error {
	stall := c.dialer.Limits.Stall
	ctx, cancel := context.WithTimeoutCause(ctx, stall, fmt.Errorf("process %d gave no answer in %v; it may be stopped", c.Server.PID, stall))
	defer cancel()
	var w welcome
	err := c.Call(ctx, helloMethod, c.dialer.Versions, &w)
	c.Version = w.Version
	return err
}

// Call calls a method, and decodes its answer into result, which may be nil.
//
// If ctx ends, Call cancels the call and waits up to a second for the answer.
// So a call that took effect all the same succeeds, and what it made is not lost.
func (c *Client) Call(ctx context.Context, method string, params, result any, files ...*os.File) error {
	received, err := c.CallForFiles(ctx, method, params, result, files...)
	CloseAll(received)
	return err
}

// CallForFiles is Call for an answer with descriptors, which the caller must close.
func (c *Client) CallForFiles(ctx context.Context, method string, params, result any, files ...*os.File) ([]*os.File, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	defer c.watch(method)()
	f, err := c.exchange(ctx, frame{Call: method, files: files}, params)
	if err != nil {
		return nil, err
	}
	m := f.message()
	defer m.discard()
	if f.Error != nil {
		err := c.dialer.Codes.decode(f.Error)
		if errors.Is(err, context.Canceled) && ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		return nil, err
	}
	if err := m.Decode(result); err != nil {
		return nil, err
	}
	return m.TakeFiles(), nil
}

func (c *Client) exchange(ctx context.Context, call frame, params any) (*frame, error) {
	answer := make(chan *frame, 1)
	c.mu.Lock()
	c.lastID++
	call.ID, c.waiting[c.lastID] = c.lastID, answer
	c.mu.Unlock()

	// If the connection has ended, the reader knows best why.
	err := c.conn.send(call, params)
	if err == nil || errors.Is(err, ErrDisconnected) {
		select {
		case f := <-answer:
			return f, nil
		case <-c.stopped:
			err = context.Cause(c.conn.ctx)
		case <-ctx.Done():
			err = context.Cause(ctx)
			_ = c.conn.send(frame{ID: call.ID, Cancel: true}, nil) // the end of the connection cancels it too
			select {
			case f := <-answer:
				return f, nil
			case <-c.stopped:
			case <-time.After(cancelGrace):
			}
		}
	}
	if c.claim(call.ID) == nil { // the reader came first
		return <-answer, nil
	}
	return nil, err
}

// claim returns the channel for a call's answer, once.
func (c *Client) claim(id uint64) chan *frame {
	c.mu.Lock()
	defer c.mu.Unlock()
	answer := c.waiting[id]
	delete(c.waiting, id)
	return answer
}

// Notify sends a notice. The server handles it before anything sent later.
func (c *Client) Notify(name string, body any, files ...*os.File) error {
	return c.conn.send(frame{Notice: name, files: files}, body)
}

// Context ends with the connection. Its cause matches [ErrDisconnected].
func (c *Client) Context() context.Context { return c.conn.ctx }

// Close ends the connection, and with it the calls in flight.
func (c *Client) Close() {
	c.conn.hangUp(errors.New("the client was closed"))
	<-c.stopped
}

func (c *Client) read() {
	defer close(c.stopped)
	defer c.conn.in.reset()
	for {
		f, err := c.conn.in.next()
		switch {
		case errors.Is(err, io.EOF):
			err = errors.New("the server closed or died")
		case err == nil:
			err = c.dispatch(f)
		}
		if err != nil {
			c.conn.hangUp(err)
			return
		}
	}
}

func (c *Client) dispatch(f *frame) error {
	if answer := c.claim(f.ID); answer != nil {
		answer <- f
		return nil
	}
	m := f.message()
	defer m.discard()
	if f.ID == 0 && f.Error != nil {
		return c.dialer.Codes.decode(f.Error)
	}
	if handle := c.dialer.Notices[f.Notice]; handle != nil {
		handle(m)
	}
	return nil
}
