package monitor

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tierstore/tierstore/stats"
)

var quiet = slog.New(slog.DiscardHandler)

type fakeStore struct {
	health stats.Health
	cause  error
	gate   chan struct{} // if set, Stats waits for it
}

func (f fakeStore) Collector() prometheus.Collector { return stats.New(nil).Collector() }
func (f fakeStore) Health() (stats.Health, error)   { return f.health, f.cause }

func (f fakeStore) Stats() stats.Snapshot {
	if f.gate != nil {
		<-f.gate
	}
	return stats.Snapshot{VRAMHits: 7}
}

// pipes is a listener in memory, on which a synctest bubble's clock can run.
type pipes struct {
	conns chan net.Conn
	once  sync.Once
}

func (p *pipes) Addr() net.Addr { return &net.UnixAddr{Name: "pipes"} }
func (p *pipes) Close() error   { p.once.Do(func() { close(p.conns) }); return nil }

func (p *pipes) Accept() (net.Conn, error) {
	if conn, ok := <-p.conns; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

// send connects, and sends what the server will take of request.
func (p *pipes) send(request string) net.Conn {
	client, server := net.Pipe()
	p.conns <- server
	go func() { _, _ = io.WriteString(client, request) }()
	return client
}

// exchange returns what the server says to request before it hangs up.
func (p *pipes) exchange(request string) string {
	answer, _ := io.ReadAll(p.send(request))
	return string(answer)
}

func start(t *testing.T, store Store) (*Server, *pipes) {
	listener := &pipes{conns: make(chan net.Conn)}
	s := serve(listener, store, quiet)
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s, listener
}

func (s *Server) expect(t *testing.T, method, path string, code int, body string) {
	t.Helper()
	w := httptest.NewRecorder()
	s.http.Handler.ServeHTTP(w, httptest.NewRequest(method, path, nil))
	if w.Code != code || !strings.Contains(w.Body.String(), body) {
		t.Errorf("%s %s: %d %.200q, want %d with %q", method, path, w.Code, w.Body, code, body)
	}
}

func TestEndpointsAreReadOnly(t *testing.T) {
	s, _ := start(t, fakeStore{health: stats.Healthy})
	s.Enter(Ready)
	for path, body := range map[string]string{
		"/": "/metrics", "/metrics": "tierstore_hits_total{", "/snapshot": `"vram_hits":7`, "/healthz": "healthy", "/readyz": "ready",
	} {
		s.expect(t, "GET", path, 200, body)
		s.expect(t, "HEAD", path, 200, "")
		for _, method := range []string{"POST", "PUT", "DELETE"} {
			s.expect(t, method, path, 405, "")
		}
	}
	s.expect(t, "GET", "/debug/pprof/", 404, "")
}

func TestProbes(t *testing.T) {
	s, _ := start(t, fakeStore{health: stats.Degraded, cause: errors.New("no context")})
	s.expect(t, "GET", "/readyz", 503, "loading")
	s.Enter(Ready)
	s.expect(t, "GET", "/readyz", 200, "ready")
	s.Enter(Draining)
	s.expect(t, "GET", "/readyz", 503, "draining")
	s.expect(t, "GET", "/healthz", 200, "degraded: no context")

	s, _ = start(t, fakeStore{health: stats.Lost, cause: errors.New("ECC\x1b[2J")})
	s.Enter(Ready)
	s.expect(t, "GET", "/healthz", 503, `lost: ECC\x1b[2J`)
	s.expect(t, "GET", "/readyz", 503, "lost: ECC")
}

func TestReportsAreLimitedAndProbesAreNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := make(chan struct{})
		s, _ := start(t, fakeStore{health: stats.Healthy, gate: gate})
		for range maxReports {
			go s.expect(t, "GET", "/snapshot", 200, "vram_hits")
		}
		synctest.Wait()
		s.expect(t, "GET", "/metrics", 503, "try again")
		s.expect(t, "GET", "/healthz", 200, "healthy")
		close(gate)
		synctest.Wait()
		s.expect(t, "GET", "/metrics", 200, "tierstore_")
	})
}

func TestBadRequestsAreRefusedOrDropped(t *testing.T) {
	const head = "GET /metrics HTTP/1.1\r\nHost: x\r\n"
	synctest.Test(t, func(t *testing.T) {
		s, listener := start(t, fakeStore{health: stats.Healthy})
		for request, want := range map[string]string{
			"nonsense\r\n\r\n": "HTTP/1.1 400",
			head + "X: " + strings.Repeat("x", 2*maxHeaderBytes) + "\r\n\r\n": "HTTP/1.1 431",
			head: "",
		} {
			began := time.Now()
			if got := listener.exchange(request); !strings.HasPrefix(got, want) || time.Since(began) > readTimeout {
				t.Errorf("%.40q got %.40q after %v, want %q", request, got, time.Since(began), want)
			}
		}

		for range maxReports {
			listener.send(head + "\r\n") // and never read
		}
		time.Sleep(writeTimeout + time.Second)
		s.expect(t, "GET", "/metrics", 200, "tierstore_")
	})
}

func TestConnectionsAreLimited(t *testing.T) {
	const probe = "GET /healthz HTTP/1.0\r\n\r\n"
	synctest.Test(t, func(t *testing.T) {
		_, listener := start(t, fakeStore{health: stats.Healthy})
		for range maxConnections {
			listener.send("G")
		}
		if got := listener.exchange(probe); got != "" {
			t.Errorf("over the limit: %q", got)
		}
		time.Sleep(readTimeout + writeTimeout + time.Second)
		if got := listener.exchange(probe); !strings.Contains(got, "healthy") {
			t.Errorf("after the others timed out: %q", got)
		}
	})
}

func TestListen(t *testing.T) {
	s, err := Listen("127.0.0.1:0", fakeStore{health: stats.Healthy}, quiet)
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	resp, err := http.Head("http://" + s.Addr() + "/healthz")
	if err != nil || resp.Body.Close() != nil || resp.StatusCode != 200 {
		t.Errorf("got %v, %v", resp, err)
	}
	if _, err := Listen(s.Addr(), fakeStore{}, quiet); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Errorf("a second server at one address: %v", err)
	}
}
