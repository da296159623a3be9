package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestASlowCallHoldsUpNoOtherAndCanBeCancelled(t *testing.T) {
	begun := make(chan struct{})
	c := connect(t, serve(t, Service{Methods: map[string]Method{
		"gives up": waiter(begun, context.Canceled), "takes effect": waiter(begun, nil),
	}}), Dialer{})
	cause := errors.New("enough")
	for method, want := range map[string]error{"gives up": cause, "takes effect": nil} {
		ctx, cancel := context.WithCancelCause(t.Context())
		done := make(chan error)
		go func() { done <- c.Call(ctx, method, nil, nil) }()
		<-begun
		echo(t, c, strings.Repeat("long", 1<<18))
		cancel(cause)
		if err := <-done; !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", method, err, want)
		}
	}
}

func TestFailedCallsLeaveTheConnectionUsable(t *testing.T) {
	errOurs := errors.New("ours")
	codes := Codes{{Name: "ours", Err: errOurs, Detail: func(error) any { return 7 }}}
	c := connect(t, serve(t, Service{Codes: codes, Limits: Limits{Answer: 500}, Methods: map[string]Method{
		"fail":  func(context.Context, *Session, *Message) (any, error) { return nil, fmt.Errorf("all %w", errOurs) },
		"panic": func(context.Context, *Session, *Message) (any, error) { panic("oops") },
	}}), Dialer{Codes: codes, Limits: Limits{Request: 2000}})
	ctx := t.Context()
	err := c.Call(ctx, "fail", nil, nil)
	wantError(t, err, errOurs, "all ours")
	if e, _ := errors.AsType[*Error](err); string(e.Detail) != "7" {
		t.Errorf("detail %s", e.Detail)
	}
	wantError(t, c.Call(ctx, "panic", nil, nil), nil, "oops")
	wantError(t, c.Call(ctx, "absent", nil, nil), ErrUnknownMethod, `"absent"`)
	wantError(t, c.Call(ctx, "echo", 1, nil), ErrMalformed, "number")
	wantError(t, c.Call(ctx, "echo", strings.Repeat("x", 1000), nil), ErrLimit, "the most is 500")
	wantError(t, c.Call(ctx, "echo", strings.Repeat("x", 3000), nil), ErrLimit, "the most is 2000")
	wantError(t, c.Call(ctx, "echo", "", nil, make([]*os.File, MaxFiles+1)...), ErrLimit, "254 descriptors")
	closed, drain := pipe(t)
	drain()
	wantError(t, c.Call(ctx, "echo", "", nil, closed), nil, "passing descriptors")
	echo(t, c, "still here")
}

func TestVersions(t *testing.T) {
	path := serve(t, Service{Versions: Versions{2, 4}})
	c, err := Dialer{Versions: Versions{1, 3}}.Dial(t.Context(), path)
	noError(t, err)
	if c.Close(); c.Version != 3 {
		t.Errorf("settled on %d", c.Version)
	}
	_, err = Dialer{Versions: one}.Dial(t.Context(), path)
	wantError(t, err, ErrVersion, "versions 2 to 4 and the client version 1; upgrade the client")
	_, err = Dialer{Versions: Versions{5, 5}}.Dial(t.Context(), path)
	wantError(t, err, ErrVersion, "upgrade the server")
}

func TestOnlyTheSameUserAndRootAreTrusted(t *testing.T) {
	noError(t, errors.Join(checkUsers(1000, 1000), checkUsers(1000, 0)))
	wantError(t, checkUsers(1000, 1001), ErrDenied, "1001")
	wantError(t, checkUsers(0, 1001), ErrDenied, "1001")
}

func TestASessionKnowsItsPeerAndClosesAfterItsCalls(t *testing.T) {
	begun, closed := make(chan struct{}), make(chan *Session, 1)
	c := connect(t, serve(t, Service{
		Open:  func(s *Session) { s.Value = "opened" },
		Close: func(s *Session) { closed <- s },
		Methods: map[string]Method{"wait": func(ctx context.Context, s *Session, m *Message) (any, error) {
			defer func() { s.Value = fmt.Sprint(s.Value, ", called") }()
			return waiter(begun, nil)(ctx, s, m)
		}},
	}), Dialer{})
	go func() {
		<-begun
		c.Close()
	}()
	wantError(t, c.Call(t.Context(), "wait", nil, nil), ErrDisconnected, "closed")
	s := <-closed
	groups, err := os.Getgroups()
	noError(t, err)
	if p := s.Peer; s.Value != "opened, called" || p.PID != os.Getpid() || p.UID != os.Geteuid() || p.GIDs[0] != os.Getegid() ||
		len(p.GIDs) > 1 && !slices.Equal(p.GIDs[1:], groups) {
		t.Errorf("value %q, peer %+v", s.Value, p)
	}
}

func TestNoticesKeepTheirOrderBothWays(t *testing.T) {
	var got, want []int
	path := serve(t, Service{Notices: map[string]func(*Session, *Message) error{
		"ping": func(s *Session, m *Message) error {
			var n int
			return errors.Join(m.Decode(&n), s.Notify("pong", n))
		},
	}})
	c := connect(t, path, Dialer{Notices: map[string]func(*Message){"pong": func(m *Message) {
		n := -1
		_ = m.Decode(&n)
		got = append(got, n)
	}}})
	for n := range 100 {
		noError(t, errors.Join(c.Notify("ping", n), c.Notify("unknown", nil)))
		want = append(want, n)
	}
	if echo(t, c, "last"); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestFilesCrossWithTheirFramesAndNoneStaysOpen(t *testing.T) {
	c := connect(t, serve(t, Service{Methods: map[string]Method{
		"sign": func(_ context.Context, _ *Session, m *Message) (any, error) {
			files := m.TakeFiles()
			_, err := files[0].Write(m.body)
			return WithFiles{Files: files}, err
		},
	}}), Dialer{})
	w, drain := pipe(t)
	unused, drainUnused := pipe(t)
	for n := range 3 {
		noError(t, c.Notify("unknown", nil, unused))
		back, err := c.CallForFiles(t.Context(), "sign", n, nil, w)
		noError(t, err)
		_, err = back[0].WriteString(",")
		noError(t, errors.Join(err, back[0].Close()))
	}
	noError(t, c.Call(t.Context(), "sign", 3, nil, w))
	noError(t, c.Call(t.Context(), "echo", strings.Repeat("x", 1<<20), nil, slices.Repeat([]*os.File{unused}, MaxFiles)...))
	wantError(t, c.Call(t.Context(), "absent", nil, nil, unused), ErrUnknownMethod, "")
	if got := drain() + drainUnused(); got != "0,1,2,3" {
		t.Errorf("the pipes got %q", got)
	}
}

func TestABadPeerIsToldWhyAndDropped(t *testing.T) {
	path := serve(t, Service{
		Limits:  Limits{Stall: 300 * time.Millisecond},
		Methods: map[string]Method{"wait": waiter(make(chan struct{}, 1), nil)},
	})
	idle, wait := connect(t, path, Dialer{}), framed(`{"id":5,"call":"wait"}`)
	for _, test := range []struct {
		hello bool
		sent  []byte
		kind  error
		words string
	}{
		{false, nil, ErrLimit, "no whole frame"},
		{false, wait, ErrMalformed, "must call hello"},
		{false, []byte("GET / HTTP/1.1\r\n"), ErrLimit, "a frame of 1195725856 bytes"},
		{true, wait[:10], ErrLimit, "no whole frame"},
		{true, framed("{"), ErrMalformed, "JSON"},
		{true, framed(`{"call":"echo"}`), ErrMalformed, "with an id"},
		{true, framed(`{"id":2,"call":"echo","files":1}`), ErrMalformed, "names 1 descriptors"},
		{true, slices.Concat(wait, wait), ErrMalformed, "in flight already"},
	} {
		c := bare(t, path, test.hello)
		_, err := c.Write(test.sent)
		noError(t, err)
		f, err := c.in.next()
		noError(t, err)
		wantError(t, Codes{}.decode(f.Error), test.kind, test.words)
		_, err = c.in.next()
		wantError(t, err, io.EOF, "")
	}
	echo(t, idle, "being idle is no fault")
}

func TestAPeerThatDoesNotReadIsDropped(t *testing.T) {
	closed := make(chan error, 1)
	path := serve(t, Service{Limits: Limits{Stall: 300 * time.Millisecond}, Close: func(s *Session) { closed <- context.Cause(s.Context()) },
		Methods: map[string]Method{"much": func(context.Context, *Session, *Message) (any, error) { return make([]byte, 4<<20), nil }},
	})
	noError(t, bare(t, path, true).send(frame{ID: 2, Call: "much"}, nil))
	wantError(t, <-closed, ErrDisconnected, "did not read")
}

func TestLimitsOnCallsAndConnections(t *testing.T) {
	begun, done := make(chan struct{}), make(chan error)
	path := serve(t, Service{Limits: Limits{Calls: 1, Connections: 1}, Methods: map[string]Method{"wait": waiter(begun, nil)}})
	c := connect(t, path, Dialer{})
	for range 100 { // the refusal races with the hello
		_, err := Dialer{Versions: one}.Dial(t.Context(), path)
		wantError(t, err, ErrLimit, "1 connections")
	}
	ctx, cancel := context.WithCancel(t.Context())
	go func() { done <- c.Call(ctx, "wait", nil, nil) }()
	<-begun
	wantError(t, c.Call(t.Context(), "echo", "", nil), ErrLimit, "1 calls in flight")
	cancel()
	noError(t, <-done)
	for range 100 {
		echo(t, c, "an answer frees its place")
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	c := connect(b, serve(b, Service{}), Dialer{})
	for b.Loop() {
		echo(b, c, "layers.7")
	}
}
