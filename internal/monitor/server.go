package monitor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tierstore/tierstore/stats"
)

const (
	maxConnections = 256 // leaves the process its descriptors for weights
	maxReports     = 8   // being made or sent at once
	maxHeaderBytes = 16 << 10

	readTimeout  = 5 * time.Second
	writeTimeout = 10 * time.Second
	idleTimeout  = 2 * time.Minute // outlasts the usual scrape intervals
	closeTimeout = time.Second
)

// Store is what a [Server] reports on.
type Store interface {
	Collector() prometheus.Collector
	Stats() stats.Snapshot
	Health() (stats.Health, error)
}

// Phase is where the store's owner is in its life. Only [Ready] passes /readyz.
type Phase string

// The phases, in order.
const (
	Loading  Phase = "loading"
	Ready    Phase = "ready"
	Draining Phase = "draining"
)

// Server answers for one store.
type Server struct {
	store       Store
	http        http.Server
	phase       atomic.Value // a Phase
	connections atomic.Int32
	reports     chan struct{} // has a token for each report under way
	served      chan error
}

// Listen starts a server at a TCP address, in the phase [Loading].
func Listen(address string, store Store, log *slog.Logger) (*Server, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("serving metrics: %w; choose another address", err)
	}
	log.Info("serving metrics", "url", "http://"+listener.Addr().String()+"/metrics")
	return serve(listener, store, log), nil
}

func serve(listener net.Listener, store Store, log *slog.Logger) *Server {
	s := &Server{store: store, reports: make(chan struct{}, maxReports), served: make(chan error, 1)}
	errorLog := slog.NewLogLogger(log.Handler(), slog.LevelWarn)
	s.http = http.Server{
		Addr: listener.Addr().String(), Handler: s.routes(errorLog), ConnState: s.limitConnections, ErrorLog: errorLog,
		ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
	}
	s.Enter(Loading)
	go func() { s.served <- s.http.Serve(listener) }()
	return s
}

// Addr returns the host and port in use.
func (s *Server) Addr() string { return s.http.Addr }

// Enter sets the phase.
func (s *Server) Enter(p Phase) { s.phase.Store(p) }

// Close gives requests under way a moment to end, and then drops them. Call it once.
func (s *Server) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if s.http.Shutdown(ctx) != nil {
		_ = s.http.Close() // it reports only on the listener, which is closed already
	}
	if err := <-s.served; !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serving metrics: %w", err)
	}
	return nil
}

func (s *Server) limitConnections(conn net.Conn, state http.ConnState) {
	switch state {
	case http.StateNew:
		if s.connections.Add(1) > maxConnections {
			conn.Close()
		}
	case http.StateClosed:
		s.connections.Add(-1)
	}
}
