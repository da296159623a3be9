package main

import (
	"testing"
	"time"

	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/vram"
)

func TestJudgeNamesTheLimit(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		stats.Snapshot
		compute time.Duration
		want    string
	}{
		"hidden copies":            {stats.Snapshot{UploadTime: 50 * ms}, 95 * ms, limitCompute},
		"a busy link":              {stats.Snapshot{UploadTime: 95 * ms, RAMStallTime: 70 * ms}, 25 * ms, limitLink},
		"a fast disk behind it":    {stats.Snapshot{UploadTime: 95 * ms, NVMeTime: 10 * ms, NVMeStallTime: 90 * ms}, 0, limitLink},
		"untimed uploads":          {stats.Snapshot{UploadsUnmeasured: 9, RAMStallTime: 90 * ms}, 0, limitLink},
		"a busy disk":              {stats.Snapshot{UploadTime: 20 * ms, NVMeTime: 90 * ms, NVMeStallTime: 80 * ms}, 0, limitDisk},
		"stages that take turns":   {stats.Snapshot{UploadTime: 30 * ms, NVMeTime: 40 * ms, NVMeStallTime: 70 * ms}, 20 * ms, limitDisk},
		"stalls with an idle link": {stats.Snapshot{UploadTime: 10 * ms, RAMStallTime: 90 * ms}, 0, limitHost},
		"nothing to do":            {stats.Snapshot{}, 0, limitHost},
	} {
		if v := judge(1, 0.1, c.Snapshot, c.compute); v.Limit != c.want {
			t.Errorf("%s: %s; want %s", name, v.Summary, c.want)
		}
	}
}

func TestAdviceSilencesTheDiskAndThenTheLink(t *testing.T) {
	v := judge(1, 1, stats.Snapshot{BytesUploaded: 6e6, UploadTime: 100 * time.Millisecond, NVMeBytes: 5e6, NVMeTime: time.Second}, time.Millisecond)
	device := vram.Info{Name: "sim", Granule: 64 << 10}
	if err := v.advise(t.Context(), plannedShapes(t)["equal"], device, new(storeFlags), setup{Device: "sim", VRAM: 3 << 20, RAM: 1 << 20}); err != nil {
		t.Fatal(err)
	}
	if len(v.Upgrades) != 3 {
		t.Fatalf("advised %+v", v.Upgrades)
	}
	ram, half, all := v.Upgrades[0], v.Upgrades[1], v.Upgrades[2]
	if ram.Flag != "--ram" || ram.Read != 0 || ram.Seconds != float64(ram.Uploaded)/6e7 {
		t.Errorf("more RAM: %+v; want a silent disk, and the link's time", ram)
	}
	if half.Flag != "--vram" || half.Uploaded == 0 || half.Uploaded >= ram.Uploaded {
		t.Errorf("more VRAM: %+v; want fewer uploads than %d", half, ram.Uploaded)
	}
	if want := (upgrade{Flag: "--vram", Budget: 8 << 20, Seconds: 0.001}); all != want {
		t.Errorf("VRAM for all: %+v, want %+v", all, want)
	}
}
