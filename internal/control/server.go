package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"
)

// acceptPause is the wait after a failed accept, as when descriptors have run out.
const acceptPause = 100 * time.Millisecond

// Method answers a call. Its result goes back as JSON, and may be a [WithFiles].
// ctx ends when the caller cancels or the connection ends.
type Method func(ctx context.Context, s *Session, m *Message) (result any, err error)

// WithFiles is a result with descriptors attached. The server closes them, sent or not.
type WithFiles struct {
	Result any
	Files  []*os.File
}

// Handle makes a Method of a function that takes its parameters decoded.
func Handle[P, R any](do func(context.Context, *Session, P) (R, error)) Method {
	return func(ctx context.Context, s *Session, m *Message) (any, error) {
		var params P
		if err := m.Decode(&params); err != nil {
			return nil, err
		}
		return do(ctx, s, params)
	}
}

// Service is what a server offers.
type Service struct {
	Versions Versions
	Methods  map[string]Method
	// Notices run on the connection's reader, so they must not wait. An error
	// ends the connection. A notice that is not here is ignored.
	Notices map[string]func(*Session, *Message) error
	// Open, if set, is called after the hello, and can fill in Session.Value.
	Open func(*Session)
	// Close, if set, is called for each opened session once its calls have returned.
	Close func(*Session)
	// Group, if not nil, is a gid whose members are let in too. The socket then has mode 0660.
	Group  *int
	Codes  Codes
	Limits Limits
	Logger *slog.Logger // gets panics and dropped peers; may be nil
}

// Server serves one socket.
type Server struct {
	service  Service
	listener *socketFile
	ctx      context.Context
	stop     context.CancelFunc
	slots    chan struct{} // one is held by each connection
	work     sync.WaitGroup
	close    func() error
}

// Listen makes a socket of mode 0600 at path, in place of a stale one, and serves it.
func Listen(path string, service Service) (*Server, error) {
	listener, err := claim(path)
	if err != nil {
		return nil, err
	}
	if service.Group != nil {
		if err := errors.Join(os.Lchown(listener.path, -1, *service.Group), os.Chmod(listener.path, 0o660)); err != nil {
			return nil, errors.Join(fmt.Errorf("opening the socket to its group: %w; the server must be a member", err), listener.Close())
		}
	}
	service.Limits = service.Limits.orDefaults()
	service.Logger = cmp.Or(service.Logger, slog.New(slog.DiscardHandler))
	s := &Server{service: service, listener: listener, slots: make(chan struct{}, service.Limits.Connections)}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.close = sync.OnceValue(func() error {
		defer s.work.Wait()
		defer s.stop()
		return listener.Close()
	})
	s.work.Go(s.accept)
	return s, nil
}

// Close removes the socket, ends every connection, and waits for handlers and
// close hooks. It does nothing to a nil server.
func (s *Server) Close() error {
	if s == nil {
		return nil
	}
	return s.close()
}

func (s *Server) accept() {
	for {
		socket, err := s.listener.AcceptUnix()
		switch {
		case err == nil:
			s.admit(socket)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			s.service.Logger.Warn("accepting on the control socket", "error", err)
			time.Sleep(acceptPause)
		}
	}
}

func (s *Server) admit(socket *net.UnixConn) {
	limits := s.service.Limits
	session := &Session{
		service: &s.service, calls: map[uint64]context.CancelFunc{},
		conn: newConn(socket, limits.Request, limits.Answer, limits.Stall),
	}
	select {
	case s.slots <- struct{}{}:
	default: // a fresh socket has room for the refusal, so this does not wait
		session.drop(fmt.Errorf("%w: the server has %d connections already; close some", ErrLimit, limits.Connections))
		return
	}
	s.work.Go(func() {
		defer func() { <-s.slots }()
		defer context.AfterFunc(s.ctx, func() { session.conn.hangUp(errors.New("the server is closing")) })()
		session.run()
	})
}
