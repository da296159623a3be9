package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"sync"
)

// Session is the server's end of one connection.
type Session struct {
	Peer    Peer
	Version int
	// Value is the service's. Set it in Service.Open, since calls run concurrently.
	Value any

	service   *Service
	conn      *conn
	work      sync.WaitGroup
	answering sync.Mutex

	mu       sync.Mutex
	calls    map[uint64]context.CancelFunc
	inFlight int // bytes in their bodies
}

// Context ends with the connection.
func (s *Session) Context() context.Context { return s.conn.ctx }

// Notify sends a notice. A client that does not read makes it wait for
// Limits.Stall and is then dropped, so hold no lock that others need.
func (s *Session) Notify(name string, body any, files ...*os.File) error {
	return s.conn.send(frame{Notice: name, files: files}, body)
}

func (s *Session) run() {
	defer s.conn.in.reset()
	if err := s.greet(); err != nil {
		s.drop(err)
		return
	}
	err := s.hook(s.service.Open)
	for err == nil {
		var f *frame
		if f, err = s.conn.in.next(); err == nil {
			err = s.dispatch(f)
		}
	}
	s.drop(err)
	s.work.Wait()
	_ = s.hook(s.service.Close) // a panic has been logged, and nobody is left to tell
}

func (s *Session) hook(do func(*Session)) error {
	return s.contain(func() error {
		if do != nil {
			do(s)
		}
		return nil
	})
}

func (s *Session) greet() (err error) {
	if s.Peer, err = peerOf(s.conn.UnixConn); err != nil {
		return err
	}
	if err := s.Peer.trustOrIn(s.service.Group); err != nil {
		return err
	}
	s.conn.in.hurry()
	f, err := s.conn.in.next()
	if err != nil {
		return err
	}
	CloseAll(f.files)
	if f.Call != helloMethod || f.ID == 0 {
		return fmt.Errorf("%w: the first frame must call %s", ErrMalformed, helloMethod)
	}
	var offered Versions
	if err := f.message().Decode(&offered); err != nil {
		return err
	}
	if s.Version, err = settle(s.service.Versions, offered); err != nil {
		return err
	}
	return s.conn.send(frame{ID: f.ID}, welcome{s.Version})
}

// drop ends the connection, and tells a peer that is still there why.
func (s *Session) drop(cause error) {
	if s.conn.ctx.Err() == nil && !errors.Is(cause, io.EOF) && !errors.Is(cause, ErrDisconnected) {
		s.service.Logger.Warn("dropped a client of the control socket", "pid", s.Peer.PID, "error", cause)
		_ = s.conn.send(frame{Error: s.service.Codes.encode(cause)}, nil) // it may not be listening
	}
	s.conn.hangUp(cause)
}

func (s *Session) dispatch(f *frame) error {
	m := f.message()
	if f.Call != "" && f.ID != 0 {
		return s.start(f.ID, f.Call, m)
	}
	defer m.discard()
	switch {
	case f.Notice != "":
		if handle := s.service.Notices[f.Notice]; handle != nil {
			return s.contain(func() error { return handle(s, m) })
		}
	case f.Cancel:
		s.mu.Lock()
		defer s.mu.Unlock()
		if cancel := s.calls[f.ID]; cancel != nil {
			cancel()
		}
	default:
		return fmt.Errorf("%w: a frame must be a call with an id, a cancel or a notice", ErrMalformed)
	}
	return nil
}

func (s *Session) start(id uint64, name string, m *Message) error {
	limits, size := s.service.Limits, len(m.body)
	s.mu.Lock()
	repeated, full, heavy := s.calls[id] != nil, len(s.calls) >= limits.Calls, s.inFlight+size > limits.InFlight
	s.mu.Unlock()
	switch {
	case repeated:
		m.discard()
		return fmt.Errorf("%w: the id %d is in flight already", ErrMalformed, id)
	case full:
		m.discard()
		return s.fail(id, fmt.Errorf("%w: the connection has %d calls in flight; wait for some", ErrLimit, limits.Calls))
	case heavy:
		m.discard()
		return s.fail(id, fmt.Errorf("%w: the connection's calls in flight would take over %d bytes; wait for some", ErrLimit, limits.InFlight))
	}
	ctx, cancel := context.WithCancel(s.conn.ctx)
	s.mu.Lock()
	s.calls[id] = cancel
	s.inFlight += size
	s.mu.Unlock()
	s.work.Go(func() {
		defer cancel()
		var result any
		err := s.contain(func() (err error) {
			defer m.discard()
			method := s.service.Methods[name]
			if method == nil {
				return fmt.Errorf("%w %.64q; the server may be older than the client", ErrUnknownMethod, name)
			}
			result, err = method(ctx, s, m)
			return err
		})
		s.answer(id, size, result, err)
	})
	return nil
}

// answer frees the call's place only when its turn to write has come, so a
// peer that does not read cannot pile answers up.
func (s *Session) answer(id uint64, size int, result any, err error) {
	f := frame{ID: id}
	if with, ok := result.(WithFiles); ok {
		result, f.files = with.Result, with.Files
		defer CloseAll(with.Files)
	}
	s.answering.Lock()
	defer s.answering.Unlock()
	s.mu.Lock()
	delete(s.calls, id)
	s.inFlight -= size
	s.mu.Unlock()
	if err == nil {
		err = s.contain(func() error { return s.conn.send(f, result) })
	}
	if err == nil {
		return
	}
	if err := s.fail(id, err); err != nil {
		s.conn.hangUp(err)
	}
}

func (s *Session) fail(id uint64, err error) error {
	return s.conn.send(frame{ID: id, Error: s.service.Codes.encode(err)}, nil)
}

// contain turns a panic into an error.
func (s *Session) contain(do func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			s.service.Logger.Error("panic on the control socket", "cause", cause, "stack", string(debug.Stack()))
			err = fmt.Errorf("a bug in the server: %v", cause)
		}
	}()
	return do()
}
