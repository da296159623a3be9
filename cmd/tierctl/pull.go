package main

import (
	"context"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/nvme"
)

func pullCommand(con *console) *cobra.Command {
	var flags cacheFlags
	var variant variantFlag
	cmd := &cobra.Command{
		Use:   "pull URL",
		Short: "Fetch a remote model into the cache folder",
		Long: `Pull fetches the weights at hf://org/name[@revision][/file] or s3://bucket/prefix,
and checks the hashes that the origin publishes. The model then opens with the
origin down. After an interruption, run pull again and it resumes.
Of a diffusers pipeline it fetches one variant, with the configs and tokenizers.`,
		Example: "  tierctl pull hf://openai-community/gpt2",
		Args:    cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 1 && checkpoint.IsHubID(args[0]) {
				return usagef("pull takes one URL; for the model on the Hugging Face hub, write hf://%s", args[0])
			}
			if len(args) != 1 || !origin.IsURL(args[0]) {
				return usagef("pull takes one URL, such as hf://org/name or s3://bucket/prefix")
			}
			opts, err := flags.reading(con)
			if err != nil {
				return err
			}
			r, err := pull(cmd.Context(), con, args[0], variant, opts)
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.define(cmd)
	variant.define(cmd)
	return cmd
}

type pullReport struct {
	Model   string  `json:"model"`
	Dir     string  `json:"dir"`
	Files   int     `json:"files"`
	Bytes   int64   `json:"bytes"`
	Fetched int64   `json:"fetched_bytes"`
	Retries uint64  `json:"retries"`
	Seconds float64 `json:"seconds"`

	Components []pulledComponent `json:"components,omitempty"`
}

type pulledComponent struct {
	component
	Files int `json:"files"`
}

func pull(ctx context.Context, con *console, url string, variant variantFlag, opts remote.Options) (report, error) {
	pipeline, accessories, err := remote.OpenPipeline(ctx, url, string(variant), opts)
	if err == nil {
		err = variant.accept(con, pipeline)
	}
	if err != nil {
		return nil, err
	}
	var models []*remote.Model
	if pipeline != nil {
		defer accessories.Close()
		models = append(models, accessories)
	}
	r := pullReport{Dir: nvme.NewCache(opts.Cache, opts.Counters).Dir()}
	for i, path := range modelPaths(pipeline, url) {
		m, err := remote.Open(ctx, path, opts)
		if err != nil {
			return nil, err
		}
		defer m.Close()
		con.warn(m.Warnings...)
		if models = append(models, m); pipeline != nil {
			r.Components = append(r.Components, pulledComponent{component{pipeline.Components[i], sizeOf(m)}, len(m.Files)})
		}
	}
	r.Model = models[0].Name
	for _, m := range models {
		r.Files, r.Bytes = r.Files+len(m.Files), r.Bytes+sizeOf(m)
	}
	bar := con.progress("pulling", r.Bytes)
	defer bar.end()
	err = remote.PullAll(ctx, models, bar.add)
	s := opts.Counters.Snapshot()
	r.Fetched, r.Retries, r.Seconds = int64(s.OriginBytes), s.OriginRetries, s.Elapsed.Seconds()
	return r, err
}

func sizeOf(m *remote.Model) (bytes int64) {
	for _, f := range m.Files {
		bytes += f.Size()
	}
	return bytes
}

func (r pullReport) render(p *page) {
	p.linef("Model    %s, %s in %s", r.Model, size.Format(r.Bytes), count(r.Files, "file"))
	p.linef("Folder   %s", r.Dir)
	if r.Fetched == 0 {
		p.linef("Fetched  nothing: all of it was on this machine")
	} else {
		p.linef("Fetched  %s in %s", size.Format(r.Fetched), brief(time.Duration(r.Seconds*1e9)))
	}
	if len(r.Components) > 0 {
		rows := [][]string{componentHeadings("FILES")}
		for _, c := range r.Components {
			rows = append(rows, c.cells(strconv.Itoa(c.Files)))
		}
		p.table("llrr", rows)
	}
}
