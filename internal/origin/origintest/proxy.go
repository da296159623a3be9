package origintest

import (
	"context"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"testing"
	"time"
)

// Fault is a way for a request to go wrong.
type Fault string

// The faults that a [Proxy] injects.
const (
	None        Fault = ""
	Throttle    Fault = "429"
	ServerError Fault = "503"
	Reset       Fault = "reset"       // the connection, halfway through the body
	Stall       Fault = "stall"       // halfway through the body, until the client leaves
	Silence     Fault = "silence"     // a stall before the header
	Short       Fault = "short body"  // that ends cleanly
	IgnoreRange Fault = "whole file"  // a 200 in answer to a range
	WrongRange  Fault = "wrong range" // the file's start, whatever was asked for
)

// Faults lists all but None.
var Faults = []Fault{Throttle, ServerError, Reset, Stall, Silence, Short, IgnoreRange, WrongRange}

// Weather is what a [Proxy] does to requests. The zero value passes them on.
type Weather struct {
	Fault      func(*http.Request) Fault // called for one request at a time
	RetryAfter string                    // the header that comes with a Throttle
	Latency    time.Duration             // added to each request
	Rate       float64                   // the cap on each connection, in bytes a second
}

// Random returns a [Weather.Fault] that gives a share of the requests one of faults.
func Random(seed uint64, share float64, faults ...Fault) func(*http.Request) Fault {
	random := rand.New(rand.NewPCG(seed, 0))
	return func(*http.Request) Fault {
		if random.Float64() >= share {
			return None
		}
		return faults[random.IntN(len(faults))]
	}
}

// Proxy stands in front of an HTTP server. It keeps the Host header, so S3's
// signatures stay valid, except those that cover a range that it changes.
type Proxy struct {
	URL string

	target    *url.URL
	transport *http.Transport

	mu      sync.Mutex
	weather Weather
}

// NewProxy starts a proxy for the server at target.
func NewProxy(t testing.TB, target string, weather Weather) *Proxy {
	parsed, err := url.Parse(target)
	if err != nil {
		t.Fatal(err)
	}
	p := &Proxy{target: parsed, weather: weather, transport: &http.Transport{MaxIdleConnsPerHost: 64, DisableCompression: true}}
	server := httptest.NewUnstartedServer(http.HandlerFunc(p.serve))
	// Stalls end with the test, even on a connection that the server has stopped watching.
	server.Config.BaseContext = func(net.Listener) context.Context { return t.Context() }
	server.Start()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
		p.transport.CloseIdleConnections()
	})
	p.URL = server.URL
	return p
}

// Set changes the weather for further requests.
func (p *Proxy) Set(weather Weather) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.weather = weather
}

func (p *Proxy) weatherFor(r *http.Request) (Weather, Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.weather.Fault == nil {
		return p.weather, None
	}
	return p.weather, p.weather.Fault(r)
}

func (p *Proxy) serve(w http.ResponseWriter, r *http.Request) {
	weather, fault := p.weatherFor(r)
	if fault == Stall && r.Method == http.MethodHead {
		fault = Silence // with its header the client would have all, and never leave
	}
	sleep(r.Context(), weather.Latency)
	out := r.Clone(r.Context())
	out.URL.Scheme, out.URL.Host, out.RequestURI = p.target.Scheme, p.target.Host, ""
	switch fault {
	case Throttle:
		w.Header().Set("Retry-After", weather.RetryAfter)
		w.WriteHeader(http.StatusTooManyRequests)
		return
	case ServerError:
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	case Silence:
		<-r.Context().Done()
		return
	case IgnoreRange:
		out.Header.Del("Range")
	case WrongRange:
		if out.Header.Get("Range") != "" {
			out.Header.Set("Range", "bytes=0-99")
		}
	}
	resp, err := p.transport.RoundTrip(out)
	if err != nil {
		w.WriteHeader(http.StatusBadGateway)
		return
	}
	defer resp.Body.Close()
	relay(r.Context(), w, resp, weather.Rate, fault)
}

func relay(ctx context.Context, w http.ResponseWriter, resp *http.Response, rate float64, fault Fault) {
	maps.Copy(w.Header(), resp.Header)
	var body io.Reader = resp.Body
	if fault == Reset || fault == Stall || fault == Short {
		w.Header().Del("Content-Length")
		body = io.LimitReader(body, resp.ContentLength/2)
	}
	w.WriteHeader(resp.StatusCode)
	began, sent, buf := time.Now(), int64(0), make([]byte, 128<<10)
	for {
		n, readErr := io.ReadFull(body, buf)
		if sent += int64(n); rate > 0 {
			sleep(ctx, time.Duration(float64(sent)/rate*1e9)-time.Since(began))
		}
		if _, err := w.Write(buf[:n]); err != nil || readErr != nil {
			break
		}
	}
	control := http.NewResponseController(w)
	_ = control.Flush() // the client may have left
	switch fault {
	case Stall:
		<-ctx.Done()
	case Reset:
		if conn, _, err := control.Hijack(); err == nil {
			_ = conn.(*net.TCPConn).SetLinger(0)
			conn.Close()
		}
	}
}

func sleep(ctx context.Context, d time.Duration) {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
}
