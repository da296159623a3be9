package tiered_test

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"reflect"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tierstore/tierstore/nvme"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
	"github.com/tierstore/tierstore/vram"
)

func wantSnapshot(t *testing.T, got, want stats.Snapshot) {
	t.Helper()
	got.Elapsed, want.Health = 0, stats.Healthy
	for field, value := range reflect.ValueOf(got).Fields() {
		if wanted := reflect.ValueOf(want).FieldByIndex(field.Index); !value.Equal(wanted) {
			t.Errorf("%s is %v, want %v", field.Name, value, wanted)
		}
	}
}

func abc(t *testing.T, opts tiered.Options) *rig {
	t.Helper()
	var groups []tiered.Group
	for _, name := range []string{"a", "b", "c"} {
		groups = append(groups, tiered.Group{Name: name, Expert: true, Parts: []tiered.Part{{Tensor: name}}})
	}
	opts.Reads = nvme.Buffered
	return newRig(t, writeFixture(t, 1, u8("a", unit), u8("b", unit), u8("c", unit)), opts, groups...)
}

// touch acquires and releases a group in a synctest bubble, and lets all that follows end.
func (r *rig) touch(group string) {
	r.t.Helper()
	noError(r.t, r.acquire(group).Release())
	settle()
}

func TestCountersOfAScript(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const copyTime = time.Second / 8
		dev := newSim(t, vram.SimOptions{Link: 8 * unit})
		r, ctx := abc(t, tiered.Options{Backend: dev, VRAM: unit, RAM: ampleRAM}), t.Context()
		hint := func(groups ...string) { noError(t, r.consumer.Prefetch(ctx, r.model, groups...)) }

		r.touch("a") // from the file
		r.use("a")   // resident, and read back
		r.touch("b") // from the file
		r.touch("a") // from RAM
		hint("b")
		settle()
		r.touch("b") // fetched in time
		hint("a")
		r.touch("a") // fetched too late
		hint("c")
		settle()
		hint()
		noError(t, r.model.Pin(ctx, "b")) // wastes c
		r.hold("b")
		settle()

		got := r.store.Stats()
		got.SyncPoints = 0 // a wait for an idle stream counts only if the host gets there first
		wantSnapshot(t, got, stats.Snapshot{
			Device:   "sim",
			VRAMHits: 3, RAMHits: 2, NVMeHits: 2, LayersLoaded: 7,
			BytesUploaded: 7 * unit, UploadOps: 7, UploadTime: 7 * copyTime, BytesDownloaded: unit, DownloadOps: 1,
			NVMeBytes: 3 * unit, NVMeBufferedBytes: 3 * unit, NVMeLoads: 3,
			VRAMEvictions: 6, VRAMBytesEvicted: 6 * unit,
			PrefetchRequests: 3, PrefetchHits: 1, PrefetchLate: 1, PrefetchWastedBytes: unit,
			RAMStallTime: 2 * copyTime, NVMeStallTime: 2 * copyTime,
			VRAMBudget: unit, VRAMUsed: unit, VRAMLeased: unit, VRAMPinned: unit, VRAMPeak: unit,
			RAMBudget: ampleRAM, RAMUsed: 3 * unit, RAMPeak: 3 * unit, // c took over the staging chunk
			PoolHits: 6, PoolMisses: 1, ResidentBytesRequested: 7 * unit, TransientBytesRequested: unit,
		})
	})
}

func TestCountersWithNoDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := abc(t, tiered.Options{Device: "none", RAM: unit})
		for _, group := range []string{"a", "a", "b"} {
			r.touch(group)
		}
		l := r.hold("a")
		if uploaded, read := l.Moved(); uploaded != 0 || read != unit {
			t.Errorf("Moved() = %d, %d", uploaded, read)
		}
		wantSnapshot(t, r.store.Stats(), stats.Snapshot{
			Device:  "none",
			RAMHits: 1, NVMeHits: 3, LayersLoaded: 3,
			NVMeBytes: 3 * unit, NVMeBufferedBytes: 3 * unit, NVMeLoads: 3,
			RAMEvictions: 2, RAMBytesEvicted: 2 * unit,
			RAMBudget: unit, RAMUsed: unit, RAMLeased: unit, RAMPeak: unit,
			PoolHits: 2, PoolMisses: 1, ResidentBytesRequested: 3 * unit,
		})
	})
}

func TestWaitsAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 2, 1, vram.SimOptions{})
		held := r.acquire(layer(0))
		q := r.another().request(layer(1))
		time.Sleep(3 * time.Second)
		noError(t, held.Release())
		q.finish()
		if got := r.store.Stats().VRAMStallTime; got != 3*time.Second {
			t.Errorf("three seconds of waiting for room were counted as %v", got)
		}

		r.store.ResetStats()
		noError(t, r.dev.Compute(r.stream, time.Second, 0, 0, 0))
		noError(t, r.consumer.Sync(t.Context()))
		if s := r.store.Stats(); s.SyncPoints != 1 || s.VRAMStallTime != 0 {
			t.Errorf("after a reset and one wait for the device: %v", s)
		}
	})
}

func TestWhatCannotBeTimedIsCountedAsUnmeasured(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := slotRig(t, 1, 1, vram.SimOptions{Link: 8 * unit, Fault: func(call string) error {
			if call == "Time" {
				return errInjected
			}
			return nil
		}})
		r.touch(layer(0))
		if s := r.store.Stats(); s.UploadsUnmeasured != 1 || s.StallsUnmeasured != 1 || s.UploadTime != 0 || s.NVMeHits != 1 {
			t.Errorf("with a broken clock: %v", s)
		}
	})
}

func TestLoggerWritesAtIntervalsAndAtClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		r := abc(t, tiered.Options{
			Backend: newSim(t, vram.SimOptions{}), VRAM: unit, RAM: ampleRAM,
			Logger: slog.New(slog.NewJSONHandler(&log, nil)), LogEvery: time.Minute,
		})
		for _, group := range []string{"a", "b"} {
			r.touch(group)
			time.Sleep(time.Minute)
		}
		r.touch("c")
		noError(t, r.store.Close())

		var hits []uint64
		for line := range bytes.Lines(log.Bytes()) {
			var record struct{ Stats stats.Snapshot }
			noError(t, json.Unmarshal(line, &record))
			hits = append(hits, record.Stats.NVMeHits)
		}
		if !reflect.DeepEqual(hits, []uint64{1, 2, 3}) {
			t.Errorf("the records have %v hits, want 1, 2 and 3", hits)
		}
	})
}

func TestNothingGrowsOverAThousandPasses(t *testing.T) {
	dev := newSim(t, vram.SimOptions{})
	r := newRig(t, evenLayers(t, 4, unit), tiered.Options{Backend: dev, VRAM: 3 * unit, RAM: ampleRAM})
	run := func(passes int) (_ stats.Snapshot, heap int64) {
		for i := range 4 * passes {
			noError(t, r.acquire(layer(i%4)).Release())
			if i%4 == 3 { // as an engine does to sample a token
				noError(t, r.consumer.Sync(t.Context()))
			}
		}
		runtime.GC()
		var mem runtime.MemStats
		runtime.ReadMemStats(&mem)
		return r.store.Stats(), int64(mem.HeapAlloc)
	}
	early, earlyHeap := run(1100) // by then the history of acquires is full
	late, lateHeap := run(1000)
	if late.VRAMPeak != early.VRAMPeak || late.RAMPeak != early.RAMPeak || late.PoolMisses != early.PoolMisses || late.VRAMLeased != 0 {
		t.Errorf("the ledgers moved from\n%v\nto\n%v", early, late)
	}
	if grown := lateHeap - earlyHeap; grown > 100<<10 {
		t.Errorf("the heap grew by %d bytes", grown)
	}
	r.pass()
}

func TestAResidentLeaseAllocatesAtMostTwice(t *testing.T) {
	r := newRig(t, evenLayers(t, 2, unit), tiered.Options{Device: "none", RAM: ampleRAM})
	r.pass()
	ctx, names := t.Context(), []string{layer(0), layer(1)}
	const leases = 1000 // in each run, since the count is rounded down
	perRun := testing.AllocsPerRun(2, func() {
		for i := range leases {
			l, err := r.consumer.Acquire(ctx, r.model, names[i%len(names)])
			noError(t, err)
			noError(t, l.Release())
		}
	})
	if each := perRun / leases; each > 2 {
		t.Errorf("Acquire and Release allocate %v times", each)
	}
}

func BenchmarkResidentLease(b *testing.B) {
	f, ctx := evenLayers(b, 1, unit), b.Context()
	store, err := tiered.Open(tiered.Options{Device: "none", RAM: ampleRAM})
	noError(b, err)
	defer func() { noError(b, store.Close()) }()
	m, err := store.Load(ctx, f.path)
	noError(b, err)
	noError(b, m.Wake(ctx))
	c, name := store.Consumer(0), layer(0)
	b.ReportAllocs()
	for b.Loop() {
		l, err := c.Acquire(ctx, m, name)
		if err == nil {
			err = l.Release()
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}
