package deploy

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"
)

const (
	patience = time.Minute // spent only by a test that fails
	poll     = 100 * time.Millisecond
)

// prometheus is the address of a running server.
type prometheus string

// startPrometheus runs one on loopback until the test ends.
func startPrometheus(t *testing.T, target string) prometheus {
	dir := t.TempDir()
	config := filepath.Join(dir, "prometheus.yml")
	check(t, os.WriteFile(config, fmt.Appendf(nil, `
scrape_configs:
  - job_name: tierstore
    scrape_interval: 500ms
    static_configs: [{targets: [%q]}]
`, target), 0o644))
	log, err := os.Create(filepath.Join(dir, "log"))
	check(t, err)
	defer log.Close()

	cmd := exec.CommandContext(t.Context(), "prometheus",
		"--config.file="+config, "--storage.tsdb.path="+filepath.Join(dir, "data"), "--web.listen-address=127.0.0.1:0")
	cmd.Stderr = log
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test's context kills it

	listening := regexp.MustCompile(`"Listening on".* address=(\S+)\s`)
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(poll) {
		if match := listening.FindStringSubmatch(read(t, log.Name())); match != nil {
			return prometheus(match[1])
		}
	}
	t.Fatalf("Prometheus did not start:\n%s", read(t, log.Name()))
	return ""
}

// await waits until a query returns a number.
func (p prometheus) await(t *testing.T, query string) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := p.hasData(query); err != nil; err = p.hasData(query) {
		if time.Now().After(deadline) {
			t.Fatalf("%s: %v", query, err)
		}
		time.Sleep(poll)
	}
}

func (p prometheus) hasData(query string) error {
	resp, err := http.Get("http://" + string(p) + "/api/v1/query?query=" + url.QueryEscape(query))
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var answer struct {
		Error string
		Data  struct{ Result []struct{ Value [2]any } }
	}
	if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil {
		return fmt.Errorf("%s: %w", resp.Status, err)
	}
	for _, sample := range answer.Data.Result {
		if value := sample.Value[1]; value != "NaN" && value != "+Inf" {
			return nil
		}
	}
	return fmt.Errorf("no data in %+v", answer)
}
