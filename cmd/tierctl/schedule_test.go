package main

import (
	"bytes"
	"fmt"
	"io"
	"math"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/stats"
	"github.com/tierstore/tierstore/tiered"
)

// writeSmallLlama writes 8.5 MiB of BF16.
func writeSmallLlama(t *testing.T) (dir string) {
	dir = filepath.Join(t.TempDir(), "llama")
	if err := (synth.Llama{Layers: 6, Hidden: 256, Intermediate: 512, Heads: 4, KVHeads: 4, Vocabulary: 1024}).Write(dir); err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestPlanPredictsASchedule(t *testing.T) {
	dir, cache := writeSmallLlama(t), "--cache-dir="+t.TempDir()
	want := reportOf[verifyReport](t, "verify", dir, "--device=none").Tensors
	for _, c := range []struct {
		flags            string
		streams, decodes bool
	}{
		{"--device=sim --vram=2MiB", true, false},
		{"--device=sim --vram=5MiB", true, false},
		{"--device=sim --vram=16MiB", false, false},
		{"--device=sim:0,sim:1 --vram=4MiB", true, false},
		{"--device=none", false, false},
		{"--device=sim --vram=3MiB --pack --ram=6MiB", true, true}, // parcels so small pay only where RAM forces them
		{"--device=sim --vram=7MiB --pack", false, true},
		{"--device=sim:0,sim:1 --vram=3MiB --pack --ram=6MiB", true, true},
	} {
		t.Run(c.flags, func(t *testing.T) {
			args := append([]string{dir, "--schedule", "--ram=16MiB", cache}, strings.Fields(c.flags)...)
			if got := reportOf[verifyReport](t, append([]string{"verify"}, args...)...).Tensors; !slices.Equal(got, want) {
				t.Error("verify gives other hashes than through leases")
			}
			plan := reportOf[planReport](t, append([]string{"plan"}, args...)...)
			run := reportOf[runReport](t, append([]string{"run", "--passes=3"}, args...)...)
			if *plan.Schedule != *run.Schedule || run.Schedule.LinkBytes > 0 != c.streams || run.Schedule.PackedBytes > 0 != c.decodes || c.streams && run.Schedule.RAMBytes < run.Schedule.StreamedBytes != c.decodes {
				t.Errorf("planned %+v, and ran %+v", *plan.Schedule, *run.Schedule)
			}
			if last := run.Passes[2]; last.Uploaded != plan.Uploaded || last.Read != 0 || run.Passes[0].Read == 0 {
				t.Errorf("planned %d bytes a pass, and ran %+v", plan.Uploaded, run.Passes)
			}
			if in := plan.Placement; len(plan.Devices) == 0 && in.VRAM+in.RAM != plan.Bytes {
				t.Errorf("placed %+v of %d bytes", in, plan.Bytes)
			}
			if passes := 3 * max(len(run.Devices), 1); run.Stats.SchedulePasses != uint64(passes) {
				t.Errorf("%d passes were counted, of %d", run.Stats.SchedulePasses, passes)
			}
		})
	}
}

func TestAPlannedScheduleKeepsItsWord(t *testing.T) {
	dir := writeSmallLlama(t)
	for pack, ram := range map[string]string{"--pack=false": "--ram=16MiB", "--pack": "--ram=6MiB"} {
		args := []string{dir, "--schedule", "--device=sim", "--vram=3MiB", ram, "--cache-dir", t.TempDir(), pack}
		uploads := func(flag string, budget int64) float64 {
			return float64(reportOf[runReport](t, slices.Concat([]string{"run", "--passes=2"}, args, []string{fmt.Sprint(flag, "=", budget)})...).Passes[1].Uploaded)
		}
		estimated := reportOf[planReport](t, append([]string{"plan"}, args...)...)
		if got := uploads("--vram", 3<<20); math.Abs(got-float64(estimated.Uploaded)) > 0.05*got {
			t.Errorf("%s: estimated %d bytes a pass, and uploaded %.0f", pack, estimated.Uploaded, got)
		}
		plan := reportOf[planReport](t, append([]string{"plan"}, args...)...) // now that it is packed
		if uploads("--vram", plan.Resident) > 0 || uploads("--vram", plan.Resident-128<<10) == 0 || uploads("--vram", plan.Least) == 0 || uploads("--ram", plan.QuietRAM) == 0 {
			t.Errorf("%s: the budgets of %+v do not hold", pack, plan)
		}
	}
}

func TestARefusedScheduleNamesABudgetThatWorks(t *testing.T) {
	dir := writeSmallLlama(t)
	refusal := regexp.MustCompile(`can never fit the (V?RAM) budget .* is (\S+) .* use leases.*leave out --schedule`)
	for _, budgets := range []string{"--device=sim --vram=2MiB --ram=2MiB", "--device=sim --vram=128KiB --ram=16MiB", "--device=none --ram=4MiB"} {
		for _, command := range []string{"plan", "run"} {
			var stderr bytes.Buffer
			args := append([]string{command, dir, "--schedule"}, strings.Fields(budgets)...)
			code := execute(t.Context(), args, io.Discard, &stderr)
			found := refusal.FindStringSubmatch(stderr.String())
			if code != exitFailure || found == nil || execute(t.Context(), append(args, "--"+strings.ToLower(found[1]), found[2]), io.Discard, &stderr) != exitOK {
				t.Errorf("%v: want a refusal, and success with its remedy; got %s", args, &stderr)
			}
		}
	}
}

func TestVerifyFindsAWrongByteInATurn(t *testing.T) {
	ctx, path := t.Context(), writeTwoLayers(t)
	files, err := openPlain(ctx, path, remote.Options{})
	if err != nil {
		t.Fatal(err)
	}
	defer files.Close()
	con, flags := newConsole(io.Discard, io.Discard), storeFlags{device: "sim", vram: size.Size{Bytes: 3 << 19}, schedule: true}
	err = flags.withEngine(ctx, con, path, func(e *engine) error {
		_, err := verify(ctx, con, e, func(tensor string, off int64, dst []byte) error {
			if off > 0 {
				tensor = "layers.0.w"
			}
			return files.read(tensor, off, dst)
		})
		return err
	})
	if want := `"layers.1.w" differs from its file at byte 1048576`; err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want an error with %s", err, want)
	}
}

func TestARunningStoreShowsItsSchedules(t *testing.T) {
	e := newEmbedder(t)
	stream, err := e.store.Device().NewStream()
	e.check(err)
	defer func() { e.check(e.store.Device().DestroyStream(stream)) }()
	s, err := e.consumer.Schedule(t.Context(), e.load(), tiered.ScheduleOptions{VRAM: 1 << 20})
	e.check(err)
	defer func() { e.check(s.Close()) }()
	graphs := e.store.Device().Graphs()
	e.check(graphs.Begin(stream))
	e.check(s.Step(stream, 0))
	e.check(s.Step(stream, 1))
	e.check(s.Join())
	graph, err := graphs.End(stream)
	e.check(err)
	for range 3 {
		e.check(graphs.Replay(graph, stream))
	}
	e.check(e.store.Device().Sync(stream))
	e.check(graphs.Destroy(graph))

	e.expect(exitOK, "ls", `(?m)^m +schedule +1 MiB +2 MiB +0 B +0 B +2 MiB +2 MiB$`)
	e.expect(exitOK, "top --once", `(?m)^ schedule  VRAM 1 MiB  RAM 2 MiB  link 2 MiB$`)
	e.expect(exitOK, "stats", `Schedules 1 MiB held, 3 passes, 6 MiB uploaded\nGraphs    3 replayed, with 6 copies; 0 out of turn`)
	if got := reportOf[tiered.Status](t, "ls").Models[0].Holdings; !slices.Equal(got, []tiered.HoldingStatus{s.Status()}) {
		t.Errorf("%+v crossed the socket for %+v", got, s.Status())
	}
	e.check(s.Sleep(t.Context(), stats.RAM))
	e.expect(exitOK, "ls", `(?m)^m +schedule .* asleep$`)
	e.expect(exitOK, "top --once", `(?m)^ schedule  asleep  RAM 2 MiB`)
}
