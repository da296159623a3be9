package deploy

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/monitor"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

func need(t *testing.T, programs ...string) {
	t.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			t.Skipf("%s is not on PATH; see docs/contributing.md", program)
		}
	}
}

func run(t *testing.T, stdin io.Reader, program string, args ...string) string {
	t.Helper()
	need(t, program)
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Stdin = stdin
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Errorf("%v: %v\n%s", cmd, err, out)
	}
	return string(out)
}

func TestUnit(t *testing.T) {
	// systemd-analyze wants the program to exist, and reports an unknown key without failing.
	unit := filepath.Join(t.TempDir(), "tierstore.service")
	check(t, os.WriteFile(unit, []byte(strings.ReplaceAll(read(t, "tierstore.service"), "/usr/local/bin/tierctl", "/bin/true")), 0o644))
	if out := run(t, nil, "systemd-analyze", "verify", unit); strings.Contains(out, "tierstore.service") {
		t.Error(out)
	}
}

func TestAlertRules(t *testing.T) {
	run(t, nil, "promtool", "check", "rules", "alerts.yml")
	run(t, nil, "promtool", "test", "rules", "alerts_test.yml")
}

func TestPrometheusScrapesAStoreUnderLoad(t *testing.T) {
	need(t, "prometheus", "promtool")
	target := busyStore(t)
	prom := startPrometheus(t, target)

	for _, series := range []string{"kernel_launches", "timed_dispatches", "uploaded_bytes", "nvme_read_bytes", "evictions", "model_hits"} {
		prom.await(t, fmt.Sprintf("rate(tierstore_%s_total[1m]) > 0", series))
	}
	// The rules' own test makes its series up, and so would not miss one that was renamed.
	for _, selector := range regexp.MustCompile(`tierstore_\w+({.*?})?`).FindAllString(read(t, "alerts.yml"), -1) {
		prom.await(t, selector)
	}
	for _, query := range dashboardQueries(t, target) {
		prom.await(t, query)
	}

	prom.await(t, `count(tierstore_budget_bytes{tier="vram"}) == 2 and count(tierstore_budget_bytes{tier="ram"}) == 1`)

	resp, err := http.Get("http://" + target + "/metrics")
	check(t, err)
	defer resp.Body.Close()
	run(t, resp.Body, "promtool", "check", "metrics")
}

// dashboardQueries returns the queries as Grafana would send them.
func dashboardQueries(t *testing.T, instance string) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	text := read(t, "dashboard.json")
	check(t, json.Unmarshal([]byte(text), &dashboard))
	variables := strings.NewReplacer("$instance", instance, "$__rate_interval", "1m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	if want := strings.Count(text, `"expr"`); len(queries) != want || want == 0 {
		t.Fatalf("found %d of the dashboard's %d queries", len(queries), want)
	}
	for _, variable := range regexp.MustCompile(`label_values\((\w+), (\w+)\)`).FindAllStringSubmatch(text, -1) {
		queries = append(queries, fmt.Sprintf(`%s{%s!=""}`, variable[1], variable[2]))
	}
	return queries
}

// busyStore streams a packed model through all three tiers of two devices until the test ends, and returns the address of its metrics.
func busyStore(t *testing.T) string {
	var devices []vram.Device
	for range 2 {
		dev, err := vram.NewSim(vram.SimOptions{Link: 100e6})
		check(t, err)
		t.Cleanup(func() { check(t, dev.Close()) })
		devices = append(devices, dev)
	}
	store, err := tiered.OpenOn(tiered.Options{VRAM: 4 << 20, RAM: 4 << 20, Pack: true, CacheDir: t.TempDir()}, devices...)
	check(t, err)
	t.Cleanup(func() { check(t, store.Close()) })
	model, err := store.LoadWith(t.Context(), writeWeights(t, 12, 1<<20), tiered.LoadOptions{Name: "odd \"name\"\n\xff"})
	check(t, err)
	check(t, model.Pack(t.Context(), nil))

	var passes sync.WaitGroup
	t.Cleanup(passes.Wait)
	for _, device := range store.Devices() {
		view, err := store.On(device)
		check(t, err)
		passes.Go(func() {
			if err := stream(t.Context(), view.Consumer(0), model); t.Context().Err() == nil {
				t.Error(err)
			}
		})
	}

	server, err := monitor.Listen("127.0.0.1:0", store, slog.New(slog.DiscardHandler))
	check(t, err)
	t.Cleanup(func() { check(t, server.Close()) })
	return server.Addr()
}

// stream makes passes, with a rest between them that leaves Prometheus some CPU.
func stream(ctx context.Context, c *tiered.Consumer, model *tiered.Model) error {
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		for _, g := range model.Info().Groups {
			lease, err := c.Acquire(ctx, model, g.Name)
			if err != nil {
				return err
			}
			if err := lease.Release(); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// writeWeights writes Gaussian BF16 layers, since noise does not pack.
func writeWeights(t *testing.T, layers int, layerBytes int64) (path string) {
	var tensors []synth.Tensor
	for i := range layers {
		tensors = append(tensors, synth.Tensor{Name: fmt.Sprintf("layers.%d.weight", i), DType: "BF16", Shape: []int64{layerBytes / 2}})
	}
	var layer []byte
	random := rand.New(rand.NewPCG(1, 2))
	for range layerBytes / 2 {
		layer = binary.LittleEndian.AppendUint16(layer, uint16(math.Float32bits(float32(random.NormFloat64()/50))>>16))
	}
	path = filepath.Join(t.TempDir(), "m.safetensors")
	check(t, synth.Write(path, tensors, func(_ int, off int64, dst []byte) { copy(dst, layer[off:]) }))
	return path
}
