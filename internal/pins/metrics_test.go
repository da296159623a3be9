package pins

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tierstore/tierstore/stats"
)

func TestPinnedMetrics(t *testing.T) {
	counters := stats.New(nil)
	counters.SetDevice("DEVICE")
	counters.Model("MODEL")
	registry := prometheus.NewRegistry()
	must(t, registry.Register(counters.Collector()))
	families, err := registry.Gather()
	must(t, err)
	var f facts
	for _, family := range families {
		for _, series := range family.GetMetric() {
			var labels []string
			for _, label := range series.GetLabel() {
				labels = append(labels, label.GetName()+"="+label.GetValue())
			}
			f.addf("%s{%s} %s", family.GetName(), strings.Join(labels, ","), strings.ToLower(family.GetType().String()))
		}
	}
	Check(t, "testdata/metrics.txt", f)
}
