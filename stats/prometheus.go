package stats

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"
)

// Collector returns a collector of the store's figures under "tierstore_", in
// bytes and seconds. Its counters cover the store's whole life, whatever is
// Reset. To put two stores in one registry, give each a label of its own with
// [prometheus.WrapRegistererWith].
func (c *Counters) Collector() prometheus.Collector {
	col := &collector{
		counters: c,
		plain:    map[metric]*prometheus.Desc{},
		stalls: metric{"stall_seconds", "How long consumers waited, on the host or on their stream."}.
			describe("tier"),
		health: metric{"device_health", "1 for the state that the device is in, and 0 for the others."}.
			describe("state"),
		modelHits: metric{"model_hits_total", "A model's groups acquired, by the slowest tier they waited for."}.
			describe("model", "tier"),
		modelResident: metric{"model_resident_bytes", "A model's bytes in the top tier."}.
			describe("model"),
	}
	for _, f := range new(Snapshot).figures() {
		if f.series.name != "" {
			col.plain[f.series.metric] = f.series.describe(f.series.labels...)
		}
	}
	return col
}

type collector struct {
	counters                                 *Counters
	plain                                    map[metric]*prometheus.Desc // those of the table
	health, stalls, modelHits, modelResident *prometheus.Desc
}

func (col *collector) Describe(ch chan<- *prometheus.Desc) {
	for _, desc := range col.plain {
		ch <- desc
	}
	ch <- col.health
	ch <- col.stalls
	ch <- col.modelHits
	ch <- col.modelResident
}

func (col *collector) Collect(ch chan<- prometheus.Metric) {
	col.counters.mu.Lock()
	others := col.counters.others
	col.counters.mu.Unlock()
	for _, c := range append([]*Counters{col.counters}, others...) {
		col.collect(c, ch)
	}
}

// collect may use the Must constructors because the only label values from
// outside, the names of the device and the models, have been made printable.
func (col *collector) collect(c *Counters, ch chan<- prometheus.Metric) {
	s := c.lifetime(c.ask())
	send := func(desc *prometheus.Desc, v sample, labels ...string) {
		ch <- prometheus.MustNewConstMetric(desc, v.kind, v.value, append([]string{s.Device}, labels...)...)
	}

	for _, f := range s.figures() {
		if desc, ok := col.plain[f.series.metric]; ok && (c.first == nil || !f.shared()) {
			send(desc, f.sample(), f.series.values...)
		}
	}
	for _, state := range []Health{Healthy, Degraded, Lost} {
		var in float64
		if state == s.Health {
			in = 1
		}
		send(col.health, varying(in), string(state))
	}
	for t := range numTiers {
		count, upTo := c.stalls[t].cumulative()
		ch <- prometheus.MustNewConstHistogram(col.stalls, count, c.stalls[t].load().Seconds(), upTo, s.Device, t.String())
	}

	c.mu.Lock()
	models := maps.Clone(c.models)
	c.mu.Unlock()
	for name, m := range models {
		name = printable(name)
		send(col.modelResident, varying(float64(m.Resident.Load())), name)
		for t := range numTiers {
			send(col.modelHits, rising(float64(m.hits[t].Load())), name, t.String())
		}
	}
}

// metric is a family of series. Its name lacks the prefix.
type metric struct{ name, help string }

// series is one member of a metric, told from the others by its label values.
type series struct {
	metric
	labels, values []string
}

// only returns the series of a metric that has no other.
func only(name, help string) series { return series{metric: metric{name, help}} }

func (m metric) with(label, value string) series { return series{m, []string{label}, []string{value}} }

func (m metric) in(t Tier) series { return m.with("tier", t.String()) }

func (m metric) describe(labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("tierstore_"+m.name, m.help, append([]string{"device"}, labels...), nil)
}

// sample is a figure in its base unit.
type sample struct {
	kind  prometheus.ValueType
	value float64
}

func rising(v float64) sample  { return sample{prometheus.CounterValue, v} }
func varying(v float64) sample { return sample{prometheus.GaugeValue, v} }
