package control

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var one = Versions{1, 1}

func noError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err, kind error, words string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want %v with %q", err, kind, words)
	}
}

func tempSocket(t testing.TB) string {
	dir, err := os.MkdirTemp("", "control") //nolint:usetesting // a socket's path must be short
	noError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return filepath.Join(dir, "s")
}

// serve adds the method echo.
func serve(t testing.TB, service Service) (path string) {
	if service.Versions == (Versions{}) {
		service.Versions = one
	}
	if service.Methods == nil {
		service.Methods = map[string]Method{}
	}
	service.Methods["echo"] = Handle(func(_ context.Context, _ *Session, text string) (string, error) { return text, nil })
	path = tempSocket(t)
	server, err := Listen(path, service)
	noError(t, err)
	t.Cleanup(func() { noError(t, server.Close()) })
	return path
}

func connect(t testing.TB, path string, d Dialer) *Client {
	t.Helper()
	d.Versions = one
	c, err := d.Dial(t.Context(), path)
	noError(t, err)
	t.Cleanup(c.Close)
	return c
}

func echo(t testing.TB, c *Client, text string) {
	t.Helper()
	var got string
	noError(t, c.Call(t.Context(), "echo", text, &got))
	if got != text {
		t.Fatalf("sent %.20q, got %.20q", text, got)
	}
}

// bare is a connection on which a test writes what it likes.
func bare(t *testing.T, path string, hello bool) *conn {
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: path})
	noError(t, err)
	c := newConn(socket, 1<<24, 1<<24, time.Minute)
	t.Cleanup(func() { c.hangUp(io.EOF) })
	if hello {
		noError(t, c.send(frame{ID: 1, Call: helloMethod}, one))
		_, err = c.in.next()
		noError(t, err)
	}
	return c
}

// pipe's reading end sees the end of the stream once every copy of the other is closed.
func pipe(t *testing.T) (w *os.File, drain func() string) {
	r, w, err := os.Pipe()
	noError(t, err)
	return w, func() string {
		defer r.Close()
		w.Close()
		noError(t, r.SetReadDeadline(time.Now().Add(time.Minute)))
		data, err := io.ReadAll(r)
		noError(t, err)
		return string(data)
	}
}

// waiter is a method that says when it has begun, and waits to be cancelled.
func waiter(begun chan<- struct{}, result error) Method {
	return func(ctx context.Context, _ *Session, _ *Message) (any, error) {
		begun <- struct{}{}
		<-ctx.Done()
		return nil, result
	}
}
