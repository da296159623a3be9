package main

import (
	"bytes"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tierstore/tierstore/cmd/tierctl/internal/forecast"
	"github.com/tierstore/tierstore/internal/checkpoint/synth"
	"github.com/tierstore/tierstore/internal/codec"
	"github.com/tierstore/tierstore/internal/codec/codectest"
	"github.com/tierstore/tierstore/internal/origin/origintest"
	"github.com/tierstore/tierstore/tiered"
)

const (
	pipelineLayer = 256 << 10
	pipelineBytes = (4 + 16 + 2) * pipelineLayer // of the variant fp16
	unetIndex     = "unet/diffusion_pytorch_model.safetensors.index.fp16.json"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// writePipeline writes a repository as they are published. It returns the files that the variant fp16 needs.
func writePipeline(t *testing.T) (dir string, needed []string) {
	dir = filepath.Join(t.TempDir(), "painter")
	small := func(name, content string) string {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
		return name
	}
	var weightMap []string
	layers := func(name string, d codec.DType, from, to int) string {
		var tensors []synth.Tensor
		for i := from; i < to; i++ {
			tensors = append(tensors, synth.Tensor{Name: fmt.Sprintf("layers.%d.w", i), DType: d.String(), Shape: []int64{pipelineLayer / 2}})
			if strings.Contains(name, "-of-") {
				weightMap = append(weightMap, fmt.Sprintf(`"layers.%d.w": %q`, i, filepath.Base(name)))
			}
		}
		data := codectest.Weights(d, uint64(len(name)), pipelineLayer/2)
		check(t, synth.Write(filepath.Join(dir, small(name, "")), tensors, func(_ int, off int64, dst []byte) { copy(dst, data[off:]) }))
		return name
	}
	needed = []string{
		small("model_index.json", `{"_class_name": "Painter", "scheduler": ["diffusers", "DDIMScheduler"], "tokenizer": ["transformers", "T5Tokenizer"],
			"vae": ["diffusers", "AutoencoderKL"], "unet": ["diffusers", "UNet"], "text_encoder": ["transformers", "T5EncoderModel"]}`),
		small("scheduler/scheduler_config.json", "{}"), small("tokenizer/spiece.model", "pieces"), small("unet/config.json", "{}"),
		layers("text_encoder/model.fp16.safetensors", codec.F16, 0, 4),
		layers("unet/diffusion_pytorch_model.fp16-00001-of-00002.safetensors", codec.F16, 0, 8),
		layers("unet/diffusion_pytorch_model.fp16-00002-of-00002.safetensors", codec.F16, 8, 16),
		layers("vae/diffusion_pytorch_model.safetensors", codec.BF16, 0, 2),
	}
	needed = append(needed, small(unetIndex, `{"weight_map": {`+strings.Join(weightMap, ",")+"}}"))
	layers("text_encoder/model.safetensors", codec.F32, 0, 4)
	layers("unet/diffusion_pytorch_model.safetensors", codec.F32, 0, 16)
	layers("all_in_one.safetensors", codec.F16, 0, 1)
	for _, name := range []string{"README.md", "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.bin.index.json", "unet/openvino_model.xml"} {
		small(name, "of no use")
	}
	return dir, needed
}

func wantOutput(t *testing.T, exit int, words string, args ...string) {
	t.Helper()
	var out bytes.Buffer
	got := execute(t.Context(), args, &out, &out)
	squeezed := strings.Join(strings.Fields(out.String()), " ")
	for word := range strings.SplitSeq(words, "|") {
		if got != exit || !strings.Contains(squeezed, word) {
			t.Errorf("%v: exit %d, want %d and %q:\n%s", args, got, exit, word, &out)
		}
	}
}

func TestInspectTakesAPipeline(t *testing.T) {
	dir, _ := writePipeline(t)
	plain, half := reportOf[inspectReport](t, "inspect", dir), reportOf[inspectReport](t, "inspect", dir, "--variant=fp16")
	if half.Bytes != pipelineBytes || plain.Bytes != (8+32+2)*pipelineLayer || half.Version == plain.Version {
		t.Errorf("plain: %d bytes, version %s; fp16: %d bytes, version %s", plain.Bytes, plain.Version, half.Bytes, half.Version)
	}
	if len(half.Files) != 4 || len(half.Tensors) != 22 || half.Tensors[4].Name != "unet/layers.0.w" || half.Components[1].Path != filepath.Join(dir, unetIndex) {
		t.Errorf("got %+v of %+v", half.Components, half.Info)
	}
	wantOutput(t, exitOK, "painter, 5.5 MiB in 22 groups|unet fp16 4 MiB 2 16 16 F16 vae - 512 KiB|all 5.5 MiB 4 22|vae/layers.1|all_in_one", "inspect", dir, "--variant=fp16")
	wantOutput(t, exitOK, "all_in_one, 256 KiB", "inspect", filepath.Join(dir, "all_in_one.safetensors"))
	wantOutput(t, exitFailure, "one of: fp16", "inspect", dir, "--variant=bf16")
	wantOutput(t, exitFailure, "no such file", "inspect", dir+"2", "--variant=fp16")
	wantOutput(t, exitFailure, "needs a pipeline", "inspect", filepath.Join(dir, "unet"), "--variant=fp16")
}

func TestPackTakesAPipeline(t *testing.T) {
	dir, _ := writePipeline(t)
	cache := "--cache-dir=" + t.TempDir()
	wantOutput(t, exitFailure, "the cache folder is full", "pack", dir, "--variant=fp16", "--cache-dir", t.TempDir(), "--cache-size=4.5MiB")
	r := reportOf[packReport](t, "pack", dir, "--variant=fp16", cache)
	var sum int64
	for _, c := range r.Components {
		sum += c.PackedBytes
		if alone := reportOf[packReport](t, "pack", c.Path, cache); alone.NewBytes != 0 || alone.PackedBytes != c.PackedBytes {
			t.Errorf("%+v by itself gave %+v", c, alone)
		}
	}
	if r.Model != "painter" || r.Bytes != pipelineBytes || r.NewBytes != r.Bytes || r.PackedBytes != sum || sum > r.Bytes*9/10 {
		t.Errorf("got %+v", r)
	}
	wantOutput(t, exitOK, "there already|unet fp16 4 MiB", "pack", dir, "--variant=fp16", cache)
}

// uploadsOf makes passes over the models, and returns what the last few uploaded on average.
func uploadsOf(t *testing.T, consumer *tiered.Consumer, models ...*tiered.Model) (bytes float64) {
	const passes, steady = 8, 3
	for pass := range passes {
		for _, m := range models {
			for _, g := range m.Info().Groups {
				lease, err := consumer.Acquire(t.Context(), m, g.Name)
				check(t, err)
				if uploaded, _ := lease.Moved(); pass >= passes-steady {
					bytes += float64(uploaded) / steady
				}
				check(t, lease.Release())
			}
		}
	}
	return bytes
}

func TestPlanPredictsAPipeline(t *testing.T) {
	dir, _ := writePipeline(t)
	args := []string{"plan", dir, "--variant=fp16", "--device=sim", "--ram=64MiB"}
	plan := reportOf[planReport](t, append(args, "--vram=3MiB")...)
	var sum forecast.Placement
	for _, c := range plan.Components {
		sum = sum.Plus(c.Placement)
	}
	if plan.Bytes != pipelineBytes || plan.Resident != pipelineBytes || plan.Least != pipelineLayer || sum != plan.Placement || sum.VRAM > 3<<20 {
		t.Errorf("got %+v, whose components have %+v", plan, sum)
	}

	store, err := tiered.Open(tiered.Options{Device: "sim", VRAM: 3 << 20, RAM: 64 << 20})
	check(t, err)
	defer store.Close()
	stream, err := store.Device().NewStream()
	check(t, err)
	consumer := store.Consumer(stream)
	var models []*tiered.Model
	for _, c := range plan.Components {
		m, err := store.Load(t.Context(), c.Path)
		check(t, err)
		models = append(models, m)
	}
	compare := func(what string, planned int64, got float64) {
		if math.Abs(float64(planned)-got) > 0.05*got {
			t.Errorf("%s: planned %d bytes a pass, and uploaded %.0f", what, planned, got)
		}
	}
	compare("in turn", plan.Uploaded, uploadsOf(t, consumer, models...))
	compare("the unet alone", plan.Components[1].Alone.Uploaded, uploadsOf(t, consumer, models[1]))

	wantOutput(t, exitOK, "vae - 512 KiB 512KiB 0 B 0 B|unet/layers.0-15 4 MiB", append(args, "--vram=3MiB")...)
	wantOutput(t, exitOK, "text_encoder/layers.0-3", append(args, "--vram=3MiB", "--device=sim:0,sim:1", "--pack", "--cache-dir", t.TempDir())...)
	wantOutput(t, exitFailure, "the largest group of painter can never fit", append(args, "--vram=128KiB")...)
	wantOutput(t, exitFailure, "leave out --schedule", append(args, "--schedule")...)
}

func TestPullTakesAPipeline(t *testing.T) {
	dir, needed := writePipeline(t)
	files, neededBytes := map[string][]byte{}, int64(0)
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name], err = os.ReadFile(filepath.Join(dir, name))
		}
		return err
	}))
	for _, name := range needed {
		neededBytes += int64(len(files[name]))
	}
	hub, cache := origintest.NewHub(t, files), t.TempDir()
	args := []string{origintest.Model, "--variant=fp16", "--cache-dir", cache}

	// Each component would fit by itself.
	wantOutput(t, exitFailure, "org/model needs|raise the cache-size", slices.Concat([]string{"pull", "--cache-size=5MiB"}, args)...)
	r := reportOf[pullReport](t, append([]string{"pull"}, args...)...)
	if served := hub.Served.Load(); served != neededBytes || r.Bytes != neededBytes-int64(len(files[unetIndex])) || len(r.Components) != 3 {
		t.Errorf("%d bytes are needed, %d were served, and pull reported %+v", neededBytes, served, r)
	}

	t.Setenv("HF_HUB_OFFLINE", "1")
	for _, command := range [][]string{{"inspect"}, {"pull"}, {"pack"}, {"plan", "--device=sim"}} {
		wantOutput(t, exitOK, "org/model|unet fp16 4 MiB", append(command, args...)...)
	}
	for _, c := range r.Components {
		wantOutput(t, exitOK, "every byte matches", "verify", c.Path, "--device=sim", "--cache-dir", cache)
	}
	store, err := tiered.Open(tiered.Options{Device: "none", CacheDir: cache})
	check(t, err)
	defer store.Close()
	unet, err := store.Load(t.Context(), r.Components[1].Path)
	check(t, err)
	check(t, unet.SaveFiles(t.Context(), t.TempDir(), "config.json"))
}
