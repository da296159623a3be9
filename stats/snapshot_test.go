package stats

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"log/slog"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func golden(t *testing.T, name, got string) {
	t.Helper()
	path := filepath.Join("testdata", name)
	if *update {
		must(t, os.WriteFile(path, []byte(got), 0o644))
	}
	want, err := os.ReadFile(path)
	must(t, err)
	if got != string(want) {
		t.Errorf("%s differs; if that is meant, run go test -update. Got:\n%s", path, got)
	}
}

// worked returns counters with a different number in every figure. It needs the
// clock of a synctest bubble.
func worked(t *testing.T) *Counters {
	t.Helper()
	c := New(nil)
	c.SetDevice("sim")
	c.WatchHealth(func() HealthReport {
		return HealthReport{Health: Degraded, Cause: errors.New("no context"), FailedCalls: 53, EnterFailures: 52, RestoreFailures: 51}
	})
	for i, counter := range []*Counter{
		&c.overflows, &c.UploadsUnmeasured, &c.StallsUnmeasured, &c.DirectFallbacks, &c.PinFailures,
		&c.FallbackDispatches, &c.LayersLoaded, &c.DownloadOps, &c.UploadOps, &c.NVMeLoads,
		&c.PrefetchLate, &c.PrefetchHits, &c.PrefetchRequests, &c.PrefetchWastedBytes,
		&c.PoolMisses, &c.PoolHits, &c.ResidentBytesRequested, &c.TransientBytesRequested, &c.SyncPoints,
		&c.BytesDownloaded, &c.BytesUploaded, &c.NVMeMappedBytes, &c.NVMeDirectBytes, &c.NVMeBufferedBytes,
		&c.VRAM.Evictions, &c.VRAM.BytesEvicted, &c.RAM.Evictions, &c.RAM.BytesEvicted,
		&c.KernelCache.Hits, &c.KernelCache.PersistentHits, &c.KernelCache.Misses, &c.KernelCache.PersistentErrors,
		&c.KernelCache.Evictions, &c.launches.slotOverflows, &c.launches.occupancyUnknown, &c.dispatches.deviceMissing,
		&c.launches.count, &c.dispatches.count,
	} {
		counter.Add(int64(101 + i))
	}
	for i, counter := range []*Counter{&c.OriginBytes, &c.OriginRequests, &c.OriginRetries, &c.OriginErrors, &c.OriginTime.ns} {
		counter.Add(int64(301 + i))
	}
	for i, counter := range []*Counter{&c.ScheduleUploads, &c.SchedulePasses, &c.GraphLaunches, &c.GraphChunks, &c.GraphsOutOfTurn, &c.ExpertHits, &c.ExpertMisses, &c.ChoicesOutOfRange} {
		counter.Add(int64(21 + i))
	}
	c.ScheduledBytes.Add(4001)
	for i, m := range []*Memory{&c.VRAM, &c.RAM} {
		base := int64(1000 * (i + 1))
		m.SetBudget(base + 6)
		must(t, m.Charge(base+5))
		must(t, m.Credit(1))
		m.Leased.Add(base + 3)
		m.Pinned.Add(base + 2)
		m.Reserved.Add(base + 1)
	}
	c.KernelCache.Bytes.SetBudget(4000)
	must(t, c.KernelCache.Bytes.Charge(3001))
	c.KernelCache.Entries.Add(7)
	for range 4 {
		c.Launch(Launch{Blocks: 10, Threads: 256, ElementsPerThread: 32, Elements: 61440, ParameterBytes: 16, Occupancy: 0.625})
		c.Dispatch(9000, 2000, 3000, 5000, true)
	}
	m := c.Model("llama")
	m.Resident.Add(900)
	for tier, hits := range []int{6, 3, 1} {
		for range hits {
			m.Hit(Tier(tier), 1)
		}
		c.Stall(Tier(tier), time.Duration(tier+1)*time.Millisecond)
	}
	c.UploadTime.Span(0, 700)
	c.NVMeTime.Begin()
	time.Sleep(1100)
	c.NVMeTime.End()
	time.Sleep(1500 * time.Millisecond)
	return c
}

func TestSnapshotGolden(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := worked(t).Snapshot()
		text, err := json.MarshalIndent(s, "", "  ")
		must(t, err)
		golden(t, "snapshot.json", string(text)+"\n")
		golden(t, "snapshot.txt", s.String()+"\n")

		var back Snapshot
		must(t, json.Unmarshal(text, &back))
		equal(t, "after a round trip", back, s)

		seen := map[float64]string{0: "an unread field"}
		for field, v := range reflect.ValueOf(s).Fields() {
			if v.Kind() == reflect.String {
				continue
			}
			n := v.Convert(reflect.TypeFor[float64]()).Float()
			if other, ok := seen[n]; ok {
				t.Errorf("%s is %v, like %s: does it have a row in the table, and a number in worked?", field.Name, n, other)
			}
			seen[n] = field.Name
		}
	})
}

func TestLogAgreesWithJSONAndDocs(t *testing.T) {
	docs, err := os.ReadFile("../docs/reference/metrics.md")
	must(t, err)
	synctest.Test(t, func(t *testing.T) {
		s := worked(t).Snapshot()
		var log bytes.Buffer
		slog.New(slog.NewJSONHandler(&log, nil)).Info("", "logged", s, "marshalled", []Snapshot{s})
		var record struct {
			Logged     map[string]any
			Marshalled [1]map[string]any
		}
		must(t, json.Unmarshal(log.Bytes(), &record))
		if len(record.Logged) == 0 || !maps.Equal(record.Logged, record.Marshalled[0]) {
			t.Errorf("the two differ in %s", &log)
		}
		for name := range record.Logged {
			if !bytes.Contains(docs, []byte("`"+name+"`")) {
				t.Errorf("docs/reference/metrics.md lacks %s", name)
			}
		}
	})
}

func TestResetAndSub(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := worked(t)
		before := c.Snapshot()
		c.Reset()
		c.Model("llama").Hit(NVMe, 1)
		c.Model("llama").Hit(Tier(7), 1)
		c.DropModel("llama")
		c.NVMeDirectBytes.Add(5)
		c.Stall(RAM, 7)
		c.Stall(RAM, -1)
		c.Stall(Tier(7), 1)
		time.Sleep(time.Second)

		want := Snapshot{
			Device: "sim", Elapsed: time.Second, NVMeHits: 1, NVMeBytes: 5, NVMeDirectBytes: 5, RAMStallTime: 7, StallsUnmeasured: 2,
			VRAMBudget: 1006, VRAMUsed: 1004, VRAMPeak: 1004, VRAMLeased: 1003, VRAMPinned: 1002, VRAMReserved: 1001,
			RAMBudget: 2006, RAMUsed: 2004, RAMPeak: 2004, RAMLeased: 2003, RAMPinned: 2002, RAMReserved: 2001,
			Health: Degraded, HealthCause: "no context", KernelCacheEntries: 7, KernelCacheBytes: 3001, ScheduledBytes: 4001,
		}
		equal(t, "after Reset", c.Snapshot(), want)
		equal(t, "after Sub", c.lifetime(c.ask()).Sub(before), want)
		equal(t, "subtracted backwards", Snapshot{}.Sub(before), Snapshot{})
	})
}

func TestRatiosAtTheEdges(t *testing.T) {
	equal(t, "an empty snapshot", Snapshot{Device: "a\nb"}.String(), `device="a\nb"`)

	const top = math.MaxUint64
	s := Snapshot{VRAMHits: top, RAMHits: top, NVMeHits: top, NVMeLoads: top, NVMeTime: 1, UploadsUnmeasured: 1}
	equal(t, "TotalAccesses", s.TotalAccesses(), top)
	equal(t, "VRAMHitRate", s.VRAMHitRate(), 1.0/3)
	equal(t, "RAMHitRate", s.RAMHitRate(), 0.5)
	equal(t, "MeanNVMeLoadTime", s.MeanNVMeLoadTime(), 0)
	equal(t, "MeanUploadTime", s.MeanUploadTime(), 0)

	equal(t, "PrefetchUseRate of no requests", Snapshot{PrefetchLate: 1}.PrefetchUseRate(), 0)
	equal(t, "PrefetchUseRate", Snapshot{PrefetchRequests: 100, PrefetchHits: 1, PrefetchLate: 74}.PrefetchUseRate(), 0.75)
	equal(t, "PrefetchUseRate past the top", Snapshot{PrefetchRequests: top, PrefetchHits: top, PrefetchLate: top}.PrefetchUseRate(), 2)
}

func TestUnmarshalRefuses(t *testing.T) {
	for _, text := range []string{`[]`, `{"vram_hits": -1}`, `{"elapsed_secs": -1}`, `{"elapsed_secs": 1e300}`} {
		if err := json.Unmarshal([]byte(text), new(Snapshot)); err == nil || !strings.Contains(err.Error(), "not a stats snapshot") {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

func TestLogger(t *testing.T) {
	for every, records := range map[time.Duration]int{time.Second: 3, 0: 1, -1: 1} {
		synctest.Test(t, func(t *testing.T) {
			var log bytes.Buffer
			c := New(nil)
			c.SetDevice("sim")
			stop := StartLogger(c, slog.New(slog.NewTextHandler(&log, nil)), every)
			time.Sleep(2500 * time.Millisecond)
			c.SyncPoints.Inc()
			stop()
			stop()
			StartLogger(c, nil, every)()
			time.Sleep(time.Minute)
			equal(t, "records", strings.Count(log.String(), "stats.device=sim"), records)
			equal(t, "records of the last work", strings.Count(log.String(), "stats.sync_points=1"), 1)
		})
	}
}
