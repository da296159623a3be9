package main

import (
	"context"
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
	cmd := &cobra.Command{
		Use:   "pull URL",
		Short: "Fetch a remote model into the cache folder",
		Long: `Pull fetches the weights at hf://org/name[@revision][/file] or s3://bucket/prefix,
and checks the hashes that the origin publishes. The model then opens with the
origin down. After an interruption, run pull again and it resumes.`,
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
			r, err := pull(cmd.Context(), con, args[0], opts)
			if err != nil {
				return err
			}
			return con.print(r)
		},
	}
	flags.define(cmd)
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
}

func pull(ctx context.Context, con *console, url string, opts remote.Options) (report, error) {
	m, err := remote.Open(ctx, url, opts)
	if err != nil {
		return nil, err
	}
	con.warn(m.Warnings...)
	r := pullReport{Model: m.Name, Dir: nvme.NewCache(opts.Cache, opts.Counters).Dir(), Files: len(m.Files)}
	for _, f := range m.Files {
		defer f.Close()
		r.Bytes += f.Size()
	}
	bar := con.progress("pulling", r.Bytes)
	defer bar.end()
	err = m.Pull(ctx, bar.add)
	s := opts.Counters.Snapshot()
	r.Fetched, r.Retries, r.Seconds = int64(s.OriginBytes), s.OriginRetries, s.Elapsed.Seconds()
	return r, err
}

func (r pullReport) render(p *page) {
	p.linef("Model    %s, %s in %s", r.Model, size.Format(r.Bytes), count(r.Files, "file"))
	p.linef("Folder   %s", r.Dir)
	if r.Fetched == 0 {
		p.linef("Fetched  nothing: all of it was on this machine")
	} else {
		p.linef("Fetched  %s in %s", size.Format(r.Fetched), brief(time.Duration(r.Seconds*1e9)))
	}
}
