package tiered

import (
	"context"
	"fmt"
	"os/user"
	"path/filepath"
	"strconv"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
)

// session is what the store keeps for one connection.
type session struct {
	trace    remoteTrace
	borrower atomic.Pointer[borrower]
}

func sessionOf(c *control.Session) *session { return c.Value.(*session) }

func (s *Store) listen(path string) (err error) {
	if dir := filepath.Dir(path); dir == privateFolder() {
		if err := makePrivate(dir); err != nil {
			return err
		}
	}
	service := control.Service{
		Versions: wire.Versions, Codes: errorCodes, Logger: s.opts.Logger,
		Methods: map[string]control.Method{
			wire.Stats:      control.Handle(s.serveStats),
			wire.Status:     func(context.Context, *control.Session, *control.Message) (any, error) { return s.Status(), nil },
			wire.Load:       control.Handle(s.serveLoad),
			wire.Unload:     control.Handle(s.serveUnload),
			wire.Warm:       s.onModel((*Model).warm),
			wire.Pin:        s.onModel((*Model).Pin),
			wire.Unpin:      s.onModel(func(m *Model, _ context.Context, groups ...string) error { return m.Unpin(groups...) }),
			wire.Sleep:      control.Handle(s.serveSleep),
			wire.Wake:       s.onModel(func(m *Model, ctx context.Context, _ ...string) error { return m.Wake(ctx) }),
			wire.Budget:     control.Handle(s.serveBudget),
			wire.StartTrace: s.serveStartTrace,
			wire.StopTrace:  serveStopTrace,
		},
		Open: func(c *control.Session) { c.Value = new(session) },
		Close: func(c *control.Session) {
			if err := sessionOf(c).trace.end(); err != nil {
				s.opts.Logger.Warn("ending the trace of a client that has gone", "error", err)
			}
		},
	}
	s.addLending(&service)
	if s.opts.SocketGroup != "" {
		if service.Group, err = lookUpGroup(s.opts.SocketGroup); err != nil {
			return err
		}
	}
	s.control, err = control.Listen(path, service)
	return err
}

func lookUpGroup(name string) (*int, error) {
	if group, err := user.LookupGroup(name); err == nil {
		name = group.Gid
	}
	gid, err := strconv.Atoi(name)
	if err != nil || gid < 0 {
		return nil, fmt.Errorf("%w: there is no group %s for the socket; give a name from /etc/group, or a number", ErrArgument, quote(name))
	}
	return &gid, nil
}
