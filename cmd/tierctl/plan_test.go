package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/tiered"
)

// reportOf runs a command that must succeed, and decodes its JSON.
func reportOf[R any](t *testing.T, args ...string) (r R) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if code := execute(t.Context(), append(args, "--json"), &stdout, &stderr); code != exitOK {
		t.Fatalf("%v: exit %d: %s", args, code, &stderr)
	}
	if err := json.Unmarshal(stdout.Bytes(), &r); err != nil {
		t.Fatal(err)
	}
	return r
}

// plannedShapes writes models of several shapes, and returns their paths by name.
func plannedShapes(t *testing.T) map[string]string {
	shapes := make(map[string][]synth.Tensor)
	add := func(shape string, bytes int64, format string, args ...any) {
		shapes[shape] = append(shapes[shape], synth.Tensor{Name: fmt.Sprintf(format, args...), DType: "U8", Shape: []int64{bytes}})
	}
	add("uneven", 1500_000, "embed_tokens.weight")
	add("uneven", 1000, "norm.weight")
	add("uneven", 1500_000, "lm_head.weight")
	for layer := range 16 {
		add("equal", 512<<10, "layers.%d.w", layer)
		add("uneven", 200_001+int64(layer%3)*150_000, "layers.%d.w", layer)
	}
	for layer := range 6 {
		add("mixture", 300_000, "layers.%d.attn.w", layer)
		for expert := range 8 {
			add("mixture", 100_000, "layers.%d.mlp.experts.%d.w", layer, expert)
		}
	}
	paths := make(map[string]string)
	for name, tensors := range shapes {
		paths[name] = filepath.Join(t.TempDir(), name+".safetensors")
		if err := synth.Write(paths[name], tensors, synth.Noise(1)); err != nil {
			t.Fatal(err)
		}
	}
	return paths
}

// steadyMean runs a model and returns the mean of its later passes.
func steadyMean(t *testing.T, args ...string) (uploaded, read float64) {
	t.Helper()
	passes, steady := 6, 3
	if strings.Contains(args[0], "mixture.") { // which experts stay drifts from pass to pass
		passes, steady = 24, 18
	}
	r := reportOf[runReport](t, append([]string{"run", "--passes", strconv.Itoa(passes)}, args...)...)
	sum := total(r.Passes[passes-steady:])
	return float64(sum.Uploaded) / float64(steady), float64(sum.Read) / float64(steady)
}

func TestPlanPredictsARun(t *testing.T) {
	for name, path := range plannedShapes(t) {
		for _, budgets := range [][]string{
			{"--device=sim", "--vram=2MiB", "--ram=32MiB"},
			{"--device=sim", "--vram=4MiB", "--ram=2MiB"},
			{"--device=sim", "--vram=6MB", "--ram=256KiB"},
			{"--device=sim", "--vram=16MiB", "--ram=1MiB"},
			{"--device=none", "--ram=2MiB"},
			{"--device=none", "--ram=5MiB"},
		} {
			t.Run(fmt.Sprint(name, budgets), func(t *testing.T) {
				args := append([]string{path}, budgets...)
				plan := reportOf[planReport](t, append([]string{"plan"}, args...)...)
				uploaded, read := steadyMean(t, args...)
				if math.Abs(float64(plan.Uploaded)-uploaded) > 0.05*uploaded {
					t.Errorf("planned to upload %d bytes a pass, and uploaded %.0f", plan.Uploaded, uploaded)
				}
				slack := 0.15
				if name == "mixture" { // which experts the cache admits is chance, so their reads are an estimate
					slack = 0.35
				}
				if math.Abs(float64(plan.Read)-read) > slack*read+0.01*float64(plan.Bytes) {
					t.Errorf("planned to read %d bytes a pass, and read %.0f", plan.Read, read)
				}
				if in := plan.Placement; in.VRAM+in.RAM+in.Disk != plan.Bytes {
					t.Errorf("placed %+v of %d bytes", in, plan.Bytes)
				}
			})
		}
	}
}

func TestPlanKnowsAboutWideBlocks(t *testing.T) {
	var tensors []synth.Tensor
	for layer := range 48 {
		tensors = append(tensors, synth.Tensor{Name: fmt.Sprintf("layers.%d.w", layer), DType: "U8", Shape: []int64{400_000}})
	}
	args := []string{filepath.Join(t.TempDir(), "m.safetensors"), "--device=sim", "--vram=16800000", "--ram=64MiB"}
	if err := synth.Write(args[0], tensors, synth.Noise(1)); err != nil {
		t.Fatal(err)
	}
	const wide = 512 << 10
	plan := reportOf[planReport](t, append([]string{"plan"}, args...)...)
	if uploaded, _ := steadyMean(t, args...); float64(plan.Uploaded) != uploaded || plan.Uploaded%wide != 0 {
		t.Errorf("planned %d bytes a pass and uploaded %.0f; want the same, in blocks of %d", plan.Uploaded, uploaded, wide)
	}
}

func TestPlanKnowsAboutPacking(t *testing.T) {
	dir := t.TempDir()
	if err := (synth.Llama{Layers: 6, Hidden: 256, Intermediate: 512, Heads: 4, KVHeads: 4, Vocabulary: 256}).Write(dir); err != nil {
		t.Fatal(err)
	}
	args := []string{dir, "--device=sim", "--vram=4MiB", "--ram=64MiB", "--cache-dir", t.TempDir(), "--pack"}
	raw, estimated := reportOf[planReport](t, "plan", dir, "--device=sim", "--vram=4MiB"), reportOf[planReport](t, append([]string{"plan"}, args...)...)
	reportOf[verifyReport](t, append([]string{"verify"}, args...)...) // packs
	uploaded, _ := steadyMean(t, args...)
	if math.Abs(float64(estimated.Uploaded)-uploaded) > 0.05*uploaded || uploaded > 0.8*float64(raw.Uploaded) || estimated.Least <= raw.Least {
		t.Errorf("planned %d bytes a pass packed and %d raw, and uploaded %.0f", estimated.Uploaded, raw.Uploaded, uploaded)
	}
}

func TestPlanKnowsWhatFP8Gains(t *testing.T) {
	path := filepath.Join(t.TempDir(), "m.safetensors")
	if err := synth.WriteFP8(path, 32<<20); err != nil {
		t.Fatal(err)
	}
	args := []string{path, "--device=sim", "--vram=16MiB", "--ram=64MiB", "--cache-dir", t.TempDir(), "--pack"}
	estimated := reportOf[planReport](t, append([]string{"plan"}, args...)...)
	packed := reportOf[packReport](t, "pack", path, "--cache-dir", args[5])
	if share := float64(packed.PackedBytes) / float64(packed.Bytes); share < 0.83 || share > 0.85 {
		t.Errorf("packed to %.3f", share)
	}
	if uploaded, _ := steadyMean(t, args...); math.Abs(float64(estimated.Uploaded)-uploaded) > 0.05*uploaded {
		t.Errorf("planned %d bytes a pass, and uploaded %.0f", estimated.Uploaded, uploaded)
	}
}

func TestPlannedBudgetsKeepTheirWord(t *testing.T) {
	for name, path := range plannedShapes(t) {
		t.Run(name, func(t *testing.T) {
			plan := reportOf[planReport](t, "plan", path, "--device=sim", "--vram=3MiB")
			if uploaded, _ := steadyMean(t, path, "--device=sim", fmt.Sprint("--vram=", plan.Resident)); uploaded > 0 {
				t.Errorf("uploaded %.0f bytes a pass with VRAM of %d", uploaded, plan.Resident)
			}
			if _, read := steadyMean(t, path, "--device=sim", "--vram=3MiB", fmt.Sprint("--ram=", plan.QuietRAM)); read > 0 {
				t.Errorf("read %.0f bytes a pass with RAM of %d", read, plan.QuietRAM)
			}

			store, err := tiered.Open(tiered.Options{Device: "sim"})
			if err != nil {
				t.Fatal(err)
			}
			defer store.Close()
			model, err := store.Load(t.Context(), path)
			if err != nil {
				t.Fatal(err)
			}
			if plan.Least != model.LeastBudget() {
				t.Errorf("the least budget is %d by the plan, and %d by the store", plan.Least, model.LeastBudget())
			}
			reportOf[planReport](t, "plan", path, "--device=sim", fmt.Sprint("--vram=", plan.Least))
		})
	}
}

func TestTheLeastBudgetServesATokenThatPicksEveryExpert(t *testing.T) {
	tensors := []synth.Tensor{{Name: "layers.0.attn.w", DType: "U8", Shape: []int64{300_000}}}
	for expert := range 8 {
		tensors = append(tensors, synth.Tensor{Name: fmt.Sprintf("layers.0.mlp.experts.%d.w", expert), DType: "U8", Shape: []int64{100_000}})
	}
	path := filepath.Join(t.TempDir(), "m.safetensors")
	if err := synth.Write(path, tensors, synth.Noise(1)); err != nil {
		t.Fatal(err)
	}
	least := reportOf[planReport](t, "plan", path, "--device=sim").Least
	if plan := reportOf[planReport](t, "plan", path, "--device=sim", fmt.Sprint("--vram=", least), "--experts-per-token=8"); plan.Uploaded == 0 {
		t.Errorf("nothing streams under the least budget, %d", least)
	}
}

func TestUniformRoutingMovesItsShareOfTheExperts(t *testing.T) {
	const experts, dense = 6 * 8 * 100_000, 6 * 300_000
	plan := reportOf[planReport](t, "plan", plannedShapes(t)["mixture"], "--device=sim", "--vram=4MiB", "--experts-per-token=2")
	// With the dense part resident, two experts in eight are asked for, and those outside VRAM are uploaded.
	want := float64(experts+dense-4<<20) * 2 / 8
	if got := float64(plan.Uploaded); got < 0.9*want || got > 1.25*want {
		t.Errorf("planned %.0f bytes a token, want about %.0f", got, want)
	}
}
