package checkpoint

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	unetAndEncoder = `{"_class_name": "P", "_name_or_path": ["a", "b"], "force_zeros": true, "safety_checker": [null, null],
		"unet": ["diffusers", "UNet"], "text_encoder": ["transformers", "CLIPTextModel"]}`

	unet    = "unet/diffusion_pytorch_model"
	encoder = "text_encoder/model"
)

// pipelineOf has weight files under these names, and indexes for those written as INDEX=SHARD.
func pipelineOf(names ...string) tree {
	tr := tree{pipelineIndex: unetAndEncoder}
	for _, name := range names {
		if index, shard, ok := strings.Cut(name, "="); ok {
			tr[index] = indexOf("a", shard)
		} else {
			tr[name] = fileA
		}
	}
	return tr
}

// findBothWays checks that a listing gives what the folder does, and makes the paths relative.
func findBothWays(t *testing.T, tr tree, variant string) (*Pipeline, error) {
	t.Helper()
	root := tr.write(t)
	p, err := FindPipeline(root, variant)
	listed, listedErr := FindListedPipeline(Listing{Root: root, Files: slices.Collect(maps.Keys(tr))}, variant, localDir(root).open)
	if (err == nil) != (listedErr == nil) || (p == nil) != (listed == nil) || p != nil && !slices.Equal(p.Components, listed.Components) {
		t.Fatalf("the folder gave %+v and %v, and its listing %+v and %v", p, err, listed, listedErr)
	}
	if p != nil {
		for i, c := range p.Components {
			_, err := load(t, c.Path)
			must(t, err)
			p.Components[i].Path = strings.TrimPrefix(c.Path, root+"/")
		}
	}
	return p, err
}

func TestAPipelineTakesTheWeightsThatDiffusersWould(t *testing.T) {
	const shard, legacyShard = "diffusion_pytorch_model.fp16-00001-of-00001.safetensors", "diffusion_pytorch_model-00001-of-00001.fp16.safetensors"
	both := []string{
		encoder + ".safetensors", encoder + ".fp16.safetensors", "text_encoder/pytorch_model.bin",
		unet + ".safetensors", unet + ".fp16.safetensors", unet + ".non_ema.safetensors", unet + ".bin",
	}
	for name, c := range map[string]struct {
		files                  []string
		variant                string
		encoder, unet, warning string // the first two follow the stem
	}{
		"plain by default": {both, "", ".safetensors", ".safetensors", "one of: fp16, non_ema"},
		"a variant":        {both, "fp16", ".fp16.safetensors", ".fp16.safetensors", ""},
		"a variant of one": {both, "non_ema", ".safetensors", ".non_ema.safetensors", "plain weights of text_encoder"},
		"the only variant that serves": {
			[]string{encoder + ".fp16.safetensors", unet + ".safetensors", unet + ".fp16.safetensors", unet + ".ema.safetensors"},
			"", ".fp16.safetensors", ".fp16.safetensors", "",
		},
		"shards": {
			[]string{encoder + ".fp16.safetensors", unet + ".safetensors", unet + ".safetensors.index.fp16.json=" + shard, "unet/" + shard},
			"fp16", ".fp16.safetensors", ".safetensors.index.fp16.json", "",
		},
		"shards as they used to be named": {
			[]string{encoder + ".fp16.safetensors", unet + ".safetensors.fp16.index.json=" + legacyShard, "unet/" + legacyShard},
			"", ".fp16.safetensors", ".safetensors.fp16.index.json", "",
		},
		"an index that came without its shards": {
			[]string{encoder + ".fp16.safetensors", unet + ".safetensors.index.json=absent.safetensors", unet + ".fp16.safetensors"},
			"", ".fp16.safetensors", ".fp16.safetensors", "",
		},
		"each library's own preference": {
			[]string{
				encoder + ".safetensors", encoder + ".safetensors.index.json=s.safetensors", "text_encoder/s.safetensors",
				unet + ".safetensors", unet + ".safetensors.index.json=s.safetensors", "unet/s.safetensors", "unet/model.safetensors",
			},
			"", ".safetensors", ".safetensors.index.json", "",
		},
		"what is no component": {
			[]string{encoder + ".safetensors", unet + ".safetensors", "sd_xl.safetensors", "vae_1_0/diffusion_pytorch_model.safetensors"},
			"", ".safetensors", ".safetensors", "no component of the pipeline: sd_xl.safetensors",
		},
	} {
		t.Run(name, func(t *testing.T) {
			p, err := findBothWays(t, pipelineOf(c.files...), c.variant)
			must(t, err)
			if len(p.Components) != 2 || p.Components[0].Path != encoder+c.encoder || p.Components[1].Path != unet+c.unet {
				t.Errorf("got %+v", p.Components)
			}
			if got := strings.Join(p.Warnings, "\n"); !strings.Contains(got, c.warning) || c.warning == "" && got != "" {
				t.Errorf("warned %q, want %q", got, c.warning)
			}
		})
	}
}

func TestAPipelineIsRefused(t *testing.T) {
	for words, c := range map[string]struct {
		tree    tree
		variant string
	}{
		"no plain weights|unet has bf16 and fp16|--variant with one of: bf16, fp16": {
			pipelineOf(encoder+".safetensors", unet+".fp16.safetensors", unet+".bf16.safetensors"), "",
		},
		"text_encoder has bf16, unet has fp16|download one variant": {pipelineOf(encoder+".bf16.safetensors", unet+".fp16.safetensors"), ""},
		"fp8 is lacking|one of: fp16":                               {pipelineOf(encoder+".safetensors", unet+".fp16.safetensors"), "fp8"},
		"only plain weights|leave out --variant":                    {pipelineOf(encoder+".safetensors", unet+".safetensors"), "fp16"},
		"unet|pickle":                                               {pipelineOf(encoder+".safetensors", unet+".bin"), ""},
		"unet|no safetensors":                                       {tree{pipelineIndex: unetAndEncoder, encoder + ".safetensors": fileA, "unet/config.json": "{}"}, ""},
		"unet|rename|mine.safetensors":                              {pipelineOf(encoder+".safetensors", "unet/mine.safetensors"), ""},
		"no component of the pipeline has weights":                  {pipelineOf(), ""},
		"model_index.json|not a JSON object":                        {tree{pipelineIndex: "[1]"}, ""},
	} {
		t.Run(words, func(t *testing.T) {
			_, err := findBothWays(t, c.tree, c.variant)
			wantRefusal(t, err, words)
		})
	}
}

func TestAPipelineLeavesOutWhatIsNotInItsFolder(t *testing.T) {
	tr := pipelineOf(unet + ".safetensors")
	tr[pipelineIndex] = `{"unet": ["diffusers", "UNet"], "vae": ["diffusers", "VAE"], "../root/unet": ["diffusers", "UNet"]}`
	p, err := findBothWays(t, tr, "")
	must(t, err)
	if len(p.Components) != 1 || len(p.Warnings) != 2 {
		t.Errorf("got %+v", p)
	}
}

func TestWhatIsNoPipeline(t *testing.T) {
	for name, tr := range map[string]tree{
		"a model":                        {single: fileA},
		"a single file with its configs": {pipelineIndex: unetAndEncoder, "unet/config.json": "{}", "sd_xl.safetensors": fileA},
	} {
		if p, err := findBothWays(t, tr, ""); p != nil || err != nil {
			t.Errorf("%s gave %+v and %v", name, p, err)
		}
	}
}

func TestAPipelineInTheHubCacheOrByItsIndex(t *testing.T) {
	const snapshot = "models--org--name/snapshots/abc/"
	tr := tree{"models--org--name/refs/main": "abc"}
	for name, content := range pipelineOf(encoder+".safetensors", unet+".safetensors") {
		tr[snapshot+name] = content
	}
	root := tr.write(t)
	for _, path := range []string{"models--org--name", snapshot + pipelineIndex} {
		if p, err := FindPipeline(filepath.Join(root, path), ""); p == nil || p.Name != "org/name" || len(p.Components) != 2 {
			t.Errorf("%s gave %+v and %v", path, p, err)
		}
	}
}
