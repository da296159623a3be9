package top

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode"

	"pgregory.net/rapid"

	"github.com/tierstore/tierstore/internal/text"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func golden(t *testing.T, name, got string) {
	t.Helper()
	path := filepath.Join("testdata", name+".txt")
	if *update {
		if err := os.WriteFile(path, []byte(got), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if want, err := os.ReadFile(path); err != nil || got != string(want) {
		t.Errorf("%s differs (%v); if that is meant, run go test -update. Got:\n%s", path, err, got)
	}
}

// model has every other layer in VRAM, and of each ten experts one in VRAM and three in RAM.
func model(name string, layers, experts int) tiered.ModelStatus {
	m := tiered.ModelStatus{Name: name}
	add := func(g tiered.GroupStatus) {
		m.Groups = append(m.Groups, g)
		m.Bytes += g.Bytes
		switch g.Tier {
		case stats.VRAM:
			m.VRAMBytes += g.Bytes
		case stats.RAM:
			m.RAMBytes += g.Bytes
		}
	}
	for i := range layers {
		add(tiered.GroupStatus{Bytes: 400 << 20, Tier: stats.Tier(i % 2), Pinned: i == 0})
	}
	for i := range experts {
		add(tiered.GroupStatus{Bytes: 4 << 20, Tier: min(stats.Tier((i%10+2)/3), stats.NVMe), Expert: true})
	}
	return m
}

// busyStore gives every figure on the screen a different value.
func busyStore() tiered.Status {
	dense, mixture := model("llama", 34, 0), model("mixture", 62, 30_000)
	dense.Priority, dense.Groups[6].Holders = 2, []string{"chat"}
	dense.Groups[3].VRAMBytes = 1
	mixture.Groups[62+12_340].Holders = []string{"batch"}
	return tiered.Status{
		Device: "cuda:0", DeviceModel: "NVIDIA H100 80GB HBM3",
		Models: []tiered.ModelStatus{dense, mixture},
		Stats: stats.Snapshot{
			Elapsed: 2 * time.Second, Health: stats.Healthy,
			VRAMBudget: 40 << 30, VRAMUsed: 36 << 30, VRAMLeased: 404 << 20, VRAMPinned: 800 << 20,
			RAMBudget: 96 << 30, RAMUsed: 48 << 30, RAMLeased: 64 << 20, RAMPinned: 3 << 30,
			VRAMHits: 3000, RAMHits: 800, NVMeHits: 200,
			PrefetchRequests: 520, PrefetchHits: 300, PrefetchLate: 207, PrefetchWastedBytes: 30e6,
			BytesUploaded: 48e9, UploadTime: time.Second, NVMeBytes: 1e9, NVMeTime: 400 * time.Millisecond,
			VRAMStallTime: 10 * time.Millisecond, RAMStallTime: 300 * time.Millisecond, NVMeStallTime: 80 * time.Millisecond,
		},
	}
}

func manyModels() (models []tiered.ModelStatus) {
	for i := range 40 {
		models = append(models, model(fmt.Sprint("adapter-", i), 8+i, 0))
	}
	return models
}

func TestFrames(t *testing.T) {
	oddNames := func(v *view) {
		v.status.DeviceModel = "\x1b]0;title\a"
		v.status.Models = []tiered.ModelStatus{model("a\x1b[2J\nb\xff\u202e", 4, 0), model(strings.Repeat("模型", 40), 4, 0)}
	}
	for name, change := range map[string]func(*view){
		"busy":        func(*view) {},
		"ascii":       func(v *view) { v.alphabet, v.status.Device = asciiAlphabet, "sim" },
		"wide":        func(v *view) { v.width, v.height = 120, 32 },
		"narrow":      func(v *view) { v.width, v.height = 50, 16 },
		"scrolled":    func(v *view) { v.status.Models, v.scroll = manyModels(), 1000 },
		"names":       oddNames,
		"names_ascii": func(v *view) { v.alphabet = asciiAlphabet; oddNames(v) },
		"gone":        func(v *view) { v.err = errors.New("no store answers\nat /run/tierstore.sock") },
		"lost": func(v *view) {
			v.recent.Health, v.recent.HealthCause = stats.Lost, "cuStreamSynchronize: an illegal address"
			v.recent.UploadsUnmeasured, v.recent.StallsUnmeasured = 1, 1
			v.status.Models[0].Asleep = true
		},
		"empty_host": func(v *view) {
			v.status = tiered.Status{Device: "none"}
			v.recent = stats.Snapshot{Health: stats.Healthy, RAMBudget: 8 << 30}
		},
	} {
		t.Run(name, func(t *testing.T) {
			v := newView(busyStore(), false)
			change(v)
			golden(t, name, plainText(v.frame()))
		})
	}
}

func TestPrintLeavesNoModelOut(t *testing.T) {
	status := busyStore()
	status.Models = manyModels()
	var out strings.Builder
	if err := Print(&out, status, true); err != nil {
		t.Fatal(err)
	}
	if got := strings.Count(out.String(), "adapter-"); got != len(status.Models) {
		t.Errorf("%d models are shown, want %d:\n%s", got, len(status.Models), &out)
	}
}

func TestAnyFrameFitsItsScreenAndIsText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		status := rapid.Make[tiered.Status]().Draw(t, "status")
		v := newView(status, rapid.Bool().Draw(t, "ascii"))
		v.width, v.height = rapid.IntRange(0, 200).Draw(t, "width"), rapid.IntRange(0, 60).Draw(t, "height")
		v.scroll = rapid.Int().Draw(t, "scroll")
		rows := v.frame()
		if len(rows) != v.height {
			t.Fatalf("%d rows, want %d", len(rows), v.height)
		}
		for _, l := range rows {
			s := l.String()
			if l.width() > v.width || text.Safe(s) != s || v.ascii && strings.ContainsFunc(s, func(r rune) bool { return r > unicode.MaxASCII }) {
				t.Fatalf("row %q cannot be shown", s)
			}
		}
	})
}

func TestFiguresCoverTheLastInterval(t *testing.T) {
	at := func(ms int, hits uint64) tiered.Status {
		return tiered.Status{Stats: stats.Snapshot{Elapsed: time.Duration(ms) * time.Millisecond, VRAMHits: hits}}
	}
	v := newView(at(5000, 100), false)
	for _, step := range []struct {
		name         string
		failed       bool
		status, want tiered.Status
	}{
		{"steady", false, at(6010, 130), at(1010, 30)},
		{"reset", false, at(200, 4), at(200, 4)},
		{"reset again, to a longer window", false, at(900, 20), at(900, 20)},
		{"steady again", false, at(1900, 45), at(1000, 25)},
		{"another server", true, at(9000, 70), at(9000, 70)},
	} {
		if step.failed {
			v.err = errors.New("gone")
		}
		if v.update(step.status, time.Second); v.recent != step.want.Stats || v.err != nil {
			t.Errorf("%s: got %v (error %v), want %v", step.name, v.recent, v.err, step.want.Stats)
		}
	}
}

func TestFoldKeepsEachTiersShare(t *testing.T) {
	experts := stripsOf(model("m", 0, 30_000), stats.VRAM)[0].cells
	var got [len(tierNames)]int
	for _, c := range fold(experts, 100) {
		got[c.tier]++
	}
	if want := [...]int{30, 90, 180}; got != want {
		t.Errorf("cells by tier: %v, want %v", got, want)
	}
}

func BenchmarkFrame(b *testing.B) {
	v := newView(busyStore(), false)
	for b.Loop() {
		v.frame()
	}
}
