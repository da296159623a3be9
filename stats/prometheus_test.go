package stats

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
)

func scrape(t *testing.T, c *Counters) string {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	must(t, registry.Register(c.Collector()))
	response := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	if response.Code != http.StatusOK {
		t.Fatal(response.Body)
	}
	return response.Body.String()
}

func TestCollectorGolden(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := worked(t)
		c.Stall(NVMe, time.Minute) // past the last bound
		text := scrape(t, c)
		golden(t, "metrics.txt", text)

		problems, err := promlint.New(strings.NewReader(text)).Lint()
		must(t, err)
		for _, p := range problems {
			t.Errorf("%s: %s", p.Metric, p.Text)
		}

		c.Reset()
		peaksFall := strings.NewReplacer("} 1005\n", "} 1004\n", "} 2005\n", "} 2004\n", "} 5e-06\n", "} 0\n")
		equal(t, "after Reset", scrape(t, c), peaksFall.Replace(text))
	})
}

func TestCollectorTakesAnyName(t *testing.T) {
	c := New(nil)
	c.SetDevice("\xff")
	names := []string{"a\xff", "a\xfe", `"a\xff"`, "a\n", "", "模型"}
	for _, name := range names {
		c.Model(name).Hit(RAM, 1)
	}
	equal(t, "models", strings.Count(scrape(t, c), "tierstore_model_resident_bytes{"), len(names))
	c.DropModel(names[0])
	equal(t, "models after a drop", strings.Count(scrape(t, c), "tierstore_model_resident_bytes{"), len(names)-1)
}
