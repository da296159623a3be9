package stats_test

import (
	"errors"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tierstore/tierstore/stats"
)

func twoDevices() (first, second *stats.Counters) {
	first = stats.New(nil)
	second = first.Beside()
	first.RAM.SetBudget(1000)
	first.NVMeDirectBytes.Add(70)
	for i, c := range []*stats.Counters{first, second} {
		c.SetDevice([]string{"sim:0", "sim:1"}[i])
		c.VRAM.SetBudget(100)
		c.BytesUploaded.Add(int64(5 + i))
		c.Model("m").Hit(stats.NVMe, 2)
		c.Stall(stats.RAM, time.Second)
		c.Dispatch(0, 0, 0, time.Duration(9-i), true)
	}
	return first, second
}

func TestSumCountsWhatIsSharedOnce(t *testing.T) {
	first, second := twoDevices()
	if s := second.Snapshot(); s.RAMBudget != 1000 || s.NVMeBytes != 70 || s.BytesUploaded != 6 {
		t.Errorf("the second device has %v", s)
	}
	got := stats.Sum(first.Snapshot(), second.Snapshot())
	want := stats.Snapshot{
		Device: "sim:0,sim:1", Elapsed: got.Elapsed, Health: stats.Healthy,
		RAMBudget: 1000, NVMeBytes: 70, NVMeDirectBytes: 70, VRAMBudget: 200, BytesUploaded: 11, NVMeHits: 4,
		RAMStallTime: 2 * time.Second, TimedDispatches: 2, DispatchDeviceTime: 17, DispatchDeviceTimeMax: 9,
	}
	if got != want {
		t.Errorf("got %v\nwant %v", got, want)
	}
}

func TestSumIsLostOnlyIfAllAre(t *testing.T) {
	first, second := twoDevices()
	lost := func() stats.HealthReport { return stats.HealthReport{Health: stats.Lost, Cause: errors.New("gone")} }
	second.WatchHealth(lost)
	if s := stats.Sum(first.Snapshot(), second.Snapshot()); s.Health != stats.Degraded || s.HealthCause != "gone" {
		t.Errorf("with one lost: %v", s)
	}
	first.WatchHealth(lost)
	if s := stats.Sum(first.Snapshot(), second.Snapshot()); s.Health != stats.Lost {
		t.Errorf("with both lost: %v", s)
	}
}

func TestSeriesOfSeveralDevicesAddUp(t *testing.T) {
	first, _ := twoDevices()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(first.Collector())
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	series, sums := map[string]int{}, map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			series[family.GetName()]++
			sums[family.GetName()] += m.GetCounter().GetValue() + m.GetGauge().GetValue()
		}
	}
	for name, want := range map[string][2]int{"uploaded_bytes_total": {2, 11}, "budget_bytes": {3, 1200}, "nvme_read_bytes_total": {3, 70}} {
		if got := [2]int{series["tierstore_"+name], int(sums["tierstore_"+name])}; got != want {
			t.Errorf("%s has %d series that add up to %d, want %v", name, got[0], got[1], want)
		}
	}
}
