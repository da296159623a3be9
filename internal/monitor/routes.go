package monitor

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/stats"
)

// routes answers GET and HEAD. The probes are outside the limit on reports, or
// a flood of scrapes would get a healthy process restarted.
func (s *Server) routes(log promhttp.Logger) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(s.store.Collector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", s.limitReports(promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: log})))
	mux.Handle("GET /snapshot", s.limitReports(http.HandlerFunc(s.snapshot)))
	mux.HandleFunc("GET /healthz", s.healthz)
	mux.HandleFunc("GET /readyz", s.readyz)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, true, "tierstore serves /metrics, /snapshot, /healthz and /readyz")
	})
	return mux
}

func (s *Server) limitReports(report http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case s.reports <- struct{}{}:
			defer func() { <-s.reports }()
			report.ServeHTTP(w, r)
		default:
			w.Header().Set("Retry-After", "1")
			reply(w, false, fmt.Sprintf("%d requests are under way; try again", maxReports))
		}
	})
}

func (s *Server) snapshot(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(s.store.Stats()) // fails only if the client has gone
}

func (s *Server) healthz(w http.ResponseWriter, _ *http.Request) {
	health, cause := s.store.Health()
	line := fmt.Sprint(health)
	if cause != nil {
		line += ": " + cause.Error()
	}
	reply(w, health != stats.Lost, line)
}

func (s *Server) readyz(w http.ResponseWriter, r *http.Request) {
	if health, _ := s.store.Health(); health == stats.Lost {
		s.healthz(w, r)
		return
	}
	phase := s.phase.Load().(Phase)
	reply(w, phase == Ready, string(phase))
}

// reply sends one line, as 200 or 503.
func reply(w http.ResponseWriter, ok bool, line string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if !ok {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	fmt.Fprintln(w, text.Safe(line))
}
