package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/tiered"
)

const servedGroup = 64 << 10

// daemon is a server running in the test's process, with the test as its systemd.
type daemon struct {
	t       *testing.T
	socket  string
	store   *tiered.Store
	systemd net.PacketConn
	stop    context.CancelFunc
	wait    func() error

	holdLoad bool // the first model's line in the log blocks until stop
	stopped  <-chan struct{}

	mu  sync.Mutex
	log bytes.Buffer
}

func newDaemon(t *testing.T) *daemon {
	dir, err := os.MkdirTemp("", "serve") //nolint:usetesting // a socket's path must be short
	mustServe(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	d := &daemon{t: t, socket: filepath.Join(dir, "control")}
	d.systemd, err = net.ListenPacket("unixgram", filepath.Join(dir, "notify"))
	mustServe(t, err)
	t.Cleanup(func() { d.systemd.Close() })
	t.Setenv("NOTIFY_SOCKET", d.systemd.LocalAddr().String())
	t.Setenv("TIERSTORE_SOCKET", d.socket)
	return d
}

// start keeps hold of the store, so that the test can be its consumer.
func (d *daemon) start(args ...string) *daemon {
	t := d.t
	flags, err := parseServe(append(args, "--device=sim", "--metrics=127.0.0.1:0")...)
	mustServe(t, err)
	con := newConsole(io.Discard, d)
	con.jsonLog = flags.jsonLog

	ctx, stop := context.WithCancel(t.Context())
	d.stopped = ctx.Done()
	opened, done := make(chan struct{}), make(chan error, 1)
	go func() {
		done <- flags.withStore(con, func(store *tiered.Store) error {
			d.store = store
			close(opened)
			return flags.serve(ctx, con.logger(), store)
		})
	}()
	select {
	case <-opened:
	case err := <-done:
		t.Fatal(err)
	}
	d.stop, d.wait = stop, sync.OnceValue(func() error { return <-done })
	t.Cleanup(func() { _ = d.wait() }) // for the tests to judge
	d.notified("STATUS=loading")
	return d
}

func mustServe(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (d *daemon) Write(p []byte) (int, error) {
	if d.holdLoad && bytes.Contains(p, []byte("msg=loaded")) {
		<-d.stopped
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.Write(p)
}

func (d *daemon) logged() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.String()
}

func (d *daemon) notified(want string) {
	d.t.Helper()
	mustServe(d.t, d.systemd.SetDeadline(time.Now().Add(time.Minute)))
	message := make([]byte, 100)
	if n, _, err := d.systemd.ReadFrom(message); err != nil || !strings.Contains(string(message[:n]), want) {
		d.t.Fatalf("systemd heard %q (%v), want %s; the log:\n%s", message[:n], err, want, d.logged())
	}
}

func (d *daemon) get(path string, code int) string {
	d.t.Helper()
	resp, err := http.Get(regexp.MustCompile(`http://[\d.:]+`).FindString(d.logged()) + path)
	mustServe(d.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != code {
		d.t.Fatalf("%s: %s %s (%v), want %d", path, resp.Status, body, err, code)
	}
	return string(body)
}

// writeServed writes a model of three groups. They are experts, which no store fetches unasked.
func writeServed(t *testing.T) (path string) {
	path = filepath.Join(t.TempDir(), "m.safetensors")
	var tensors []synth.Tensor
	for i := range 3 {
		tensors = append(tensors, synth.Tensor{Name: fmt.Sprintf("layers.0.mlp.experts.%d.w", i), DType: "U8", Shape: []int64{servedGroup}})
	}
	mustServe(t, synth.Write(path, tensors, synth.Noise(1)))
	return path
}

// lease loads a model, acquires its groups in the given order, and keeps the last.
func (d *daemon) lease(order ...int) (l *tiered.Lease) {
	ctx, c := d.t.Context(), d.store.Consumer(0)
	model, err := d.store.Load(ctx, writeServed(d.t))
	mustServe(d.t, err)
	for _, i := range order {
		if l != nil {
			mustServe(d.t, l.Release())
		}
		l, err = c.Acquire(ctx, model, model.Info().Groups[i].Name)
		mustServe(d.t, err)
		mustServe(d.t, c.Sync(ctx))
	}
	return l
}

func TestServeLoadsWhatTheConfigSaysAndExitsZero(t *testing.T) {
	d := newDaemon(t)
	config := writeConfig(t, fmt.Sprintf(`
device = "sim"
vram = %d
warm = true
log-format = "json"
models = [
  {path = %[2]q, name = "first\u009b", priority = 1},
  {path = %[2]q, name = "crowded out"},
  {path = %[2]q, name = "pinned", pin = true},
]`, 6*servedGroup, writeServed(t)))
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	exit := make(chan int, 1)
	go func() { exit <- execute(ctx, []string{"serve", "--config", config}, io.Discard, d) }()
	d.notified("STATUS=loading")
	d.notified("READY=1")

	c, err := dial(ctx, d.socket)
	mustServe(t, err)
	defer c.Close()
	status, err := c.status(ctx)
	mustServe(t, err)
	var got []string
	for _, m := range status.Models {
		got = append(got, fmt.Sprintln(m.Priority, m.VRAMBytes/servedGroup, m.Groups[0].Pinned))
	}
	if got, want := strings.Join(got, ""), "1 3 false\n0 0 false\n0 3 true\n"; got != want {
		t.Errorf("priority, groups in VRAM and pin:\n%swant:\n%s", got, want)
	}

	stop()
	d.notified("STOPPING=1")
	if code, log := <-exit, d.logged(); code != exitOK || strings.Contains(log, "http://") || strings.Contains(log, "\u009b") {
		t.Errorf("exit %d; want 0, no HTTP, and no control character in:\n%s", code, log)
	}
	for line := range strings.Lines(d.logged()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}
}

func TestServeFailsOnAModelThatItCannotServe(t *testing.T) {
	path := writeServed(t)
	for arg, want := range map[string]string{"--pin": `pinning "m"`, "absent": "absent"} {
		d := newDaemon(t)
		code := execute(t.Context(), []string{"serve", path, "--device=sim", "--vram=64KiB", arg}, io.Discard, d)
		if code != exitFailure || !strings.Contains(d.logged(), want) {
			t.Errorf("%s: exit %d: %s", arg, code, d.logged())
		}
	}
}

func TestServeListensWhileItLoadsAndStopsThere(t *testing.T) {
	d := newDaemon(t)
	d.holdLoad = true
	d.start(writeServed(t), "--warm")
	d.get("/healthz", 200)
	if body := d.get("/readyz", 503); body != "loading\n" {
		t.Errorf("/readyz says %q", body)
	}
	d.stop()
	mustServe(t, d.wait())
}

func TestServeDrains(t *testing.T) {
	d := newDaemon(t).start()
	d.notified("READY=1")
	d.get("/readyz", 200)
	l := d.lease(0)
	d.stop()
	d.notified("STOPPING=1")
	if body := d.get("/readyz", 503); body != "draining\n" {
		t.Errorf("/readyz says %q", body)
	}
	d.get("/healthz", 200)
	mustServe(t, l.Release())
	mustServe(t, d.wait())
}

func TestServeNamesTheLeasesThatOutlastTheDrain(t *testing.T) {
	d := newDaemon(t).start("--drain-timeout=1ms")
	d.lease(2)
	d.stop()
	if err := d.wait(); err == nil || !regexp.MustCompile(`drain-timeout of 1ms.*experts\.2`).MatchString(d.logged()) {
		t.Errorf("got %v, and the log:\n%s", err, d.logged())
	}
}

func TestEveryOutputGivesTheFiguresOfAScript(t *testing.T) {
	d := newDaemon(t).start("--vram=64KiB", "--ram=16MiB", "--reads=buffered", "--log-stats=10ms", "--log-format=json")
	// VRAM holds one group, and RAM all. So 0 comes from disk and then is resident four times, 1 and 2 come
	// from disk, and 0 and 1 from RAM: five uploads, of which all but the first evict.
	l := d.lease(0, 0, 0, 0, 0, 1, 2, 0, 1)
	figures := []struct {
		name, series string
		want         float64
	}{
		{"vram_hits", `hits_total{device="sim",tier="vram"}`, 4},
		{"ram_hits", `hits_total{device="sim",tier="ram"}`, 2},
		{"nvme_hits", `hits_total{device="sim",tier="nvme"}`, 3},
		{"layers_loaded", `layers_loaded_total{device="sim"}`, 5},
		{"upload_ops", `uploads_total{device="sim"}`, 5},
		{"bytes_uploaded", `uploaded_bytes_total{device="sim"}`, 5 * servedGroup},
		{"nvme_loads", `nvme_loads_total{device="sim"}`, 3},
		{"nvme_bytes", `nvme_read_bytes_total{device="sim",method="buffered"}`, 3 * servedGroup},
		{"vram_evictions", `evictions_total{device="sim",tier="vram"}`, 4},
		{"vram_bytes_evicted", `evicted_bytes_total{device="sim",tier="vram"}`, 4 * servedGroup},
		{"ram_evictions", `evictions_total{device="sim",tier="ram"}`, 0},
		{"prefetch_requests", `prefetch_requests_total{device="sim"}`, 0},
		{"vram_used_bytes", `used_bytes{device="sim",tier="vram"}`, servedGroup},
		{"vram_leased_bytes", `leased_bytes{device="sim",tier="vram"}`, servedGroup},
		{"ram_budget_bytes", `budget_bytes{device="sim",tier="ram"}`, 16 << 20},
	}

	var printed bytes.Buffer
	if code := execute(t.Context(), []string{"stats", "--json"}, &printed, &printed); code != exitOK {
		t.Fatalf("exit %d: %s", code, &printed)
	}
	metrics := d.get("/metrics", 200)
	outputs := map[string]string{"tierctl stats": printed.String(), "/snapshot": d.get("/snapshot", 200), "the log": d.nextLoggedStats()}
	for name, text := range outputs {
		var got map[string]any
		mustServe(t, json.Unmarshal([]byte(text), &got))
		for _, f := range figures {
			if got[f.name] != f.want {
				t.Errorf("%s has %s = %v, want %v", name, f.name, got[f.name], f.want)
			}
		}
	}
	for _, f := range figures {
		if line := "\ntierstore_" + f.series + " " + strconv.FormatFloat(f.want, 'g', -1, 64) + "\n"; !strings.Contains(metrics, line) {
			t.Errorf("/metrics lacks %s", line)
		}
	}
	mustServe(t, l.Release())
}

// nextLoggedStats skips a line, which may have been taken before the call and written after.
func (d *daemon) nextLoggedStats() string {
	snapshot := regexp.MustCompile(`"stats":({.*})}\n`)
	for from, deadline := len(d.logged()), time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if lines := snapshot.FindAllStringSubmatch(d.logged()[from:], 2); len(lines) == 2 {
			return lines[1][1]
		}
	}
	d.t.Fatalf("no snapshots in the log:\n%s", d.logged())
	return ""
}
