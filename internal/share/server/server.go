// Package server answers a store's control socket. It lets an operator load, move and watch
// models, and lends their memory to other processes, each through an account with one engine.
//
// Its locks come before an engine's.
package server

import (
	"context"
	"fmt"
	"log/slog"
	"os/user"
	"strconv"
	"sync/atomic"

	"github.com/tierstore/tierstore/internal/backend"
	"github.com/tierstore/tierstore/internal/control"
	"github.com/tierstore/tierstore/internal/control/wire"
	"github.com/tierstore/tierstore/internal/errs"
	"github.com/tierstore/tierstore/internal/roster"
	"github.com/tierstore/tierstore/internal/share"
)

// Options shape a server.
type Options struct {
	Quota     int64 // the most that a client may lease and pin, if not zero
	CacheSize int64
	Logger    *slog.Logger
}

// Server serves a roster whose backends are all engines.
type Server struct {
	Options
	roster    *roster.Roster
	control   *control.Server // nil until Listen
	borrowers borrowerSet
	shelf     shelf
}

// New returns a server that does not listen yet.
func New(r *roster.Roster, opts Options) *Server {
	return &Server{Options: opts, roster: r, shelf: shelf{turns: map[string]chan struct{}{}, lendings: map[*roster.Model]*lending{}}}
}

// session is what the server keeps for one connection.
type session struct {
	trace    remoteTrace
	borrower atomic.Pointer[borrower]
}

func sessionOf(c *control.Session) *session { return c.Value.(*session) }

// devicesOf returns those that a connection's calls are about: a borrower's own, or else all.
func (s *Server) devicesOf(c *control.Session) backend.Set {
	if b := sessionOf(c).borrower.Load(); b != nil {
		return backend.Set{b.engine}
	}
	return s.roster.Backends
}

// Listen opens the socket. If group is not empty, its members may connect too.
func (s *Server) Listen(path, group string) (err error) {
	if err := share.Prepare(path); err != nil {
		return err
	}
	service := control.Service{
		Versions: wire.Versions, Codes: share.Codes, Logger: s.Logger,
		Methods: map[string]control.Method{
			wire.Stats: control.Handle(s.stats),
			wire.Status: func(context.Context, *control.Session, *control.Message) (any, error) {
				return s.roster.Backends.Status(), nil
			},
			wire.Load:       control.Handle(s.load),
			wire.Unload:     control.Handle(s.unload),
			wire.Warm:       s.onGroups(backend.Placements.Wake),
			wire.Pin:        s.onGroups(backend.Placements.Pin),
			wire.Unpin:      s.onGroups(func(ps backend.Placements, _ context.Context, groups []int) error { return ps.Unpin(groups) }),
			wire.Sleep:      control.Handle(s.sleep),
			wire.Wake:       s.onGroups(func(ps backend.Placements, ctx context.Context, _ []int) error { return ps.Wake(ctx, nil) }),
			wire.Budget:     control.Handle(s.budget),
			wire.StartTrace: s.startTrace,
			wire.StopTrace:  stopTrace,
		},
		Open: func(c *control.Session) { c.Value = new(session) },
		Close: func(c *control.Session) {
			if err := sessionOf(c).trace.end(); err != nil {
				s.Logger.Warn("ending the trace of a client that has gone", "error", err)
			}
		},
	}
	s.addLending(&service)
	if group != "" {
		if service.Group, err = lookUpGroup(group); err != nil {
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
		return nil, fmt.Errorf("%w: there is no group %s for the socket; give a name from /etc/group, or a number", errs.ErrArgument, errs.Quote(name))
	}
	return &gid, nil
}

// Close is for a store that is shut and has no lease out.
func (s *Server) Close() error {
	err := s.control.Close()
	for _, b := range s.borrowers.list() {
		b.end()
	}
	s.borrowers.running.Wait()
	return err
}
