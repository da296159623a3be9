package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/tierstore/tierstore/internal/checkpoint"
	"github.com/tierstore/tierstore/internal/origin/remote"
	"github.com/tierstore/tierstore/internal/pack"
	"github.com/tierstore/tierstore/internal/size"
	"github.com/tierstore/tierstore/nvme"
)

func packCommand(con *console) *cobra.Command {
	var flags cacheFlags
	var variant variantFlag
	cmd := &cobra.Command{
		Use:   "pack PATH",
		Short: "Pack a checkpoint's weights into the cache folder",
		Long: `Pack writes a checkpoint's tensors to the cache folder, losing no bit, for a store
with --pack to use. BF16 shrinks to about two thirds of its size, and F8_E4M3, F16
and F32 to about five sixths. The checkpoint is only read, and is still needed.
After an interruption, run pack again and it resumes. Of a diffusers pipeline it
packs every component.`,
		Example: "  tierctl pack /models/llama",
		Args:    onePath,
		RunE: func(cmd *cobra.Command, args []string) error {
			opts, err := flags.reading(con)
			if err != nil {
				return err
			}
			r, err := packPath(cmd.Context(), con, args[0], variant, opts)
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

type packReport struct {
	Model string `json:"model"`
	Dir   string `json:"dir"`
	pack.Report
	NewBytes int64 `json:"new_bytes"` // raw, of what was not packed before

	Components []packedComponent `json:"components,omitempty"`
}

type packedComponent struct {
	component
	PackedBytes int64 `json:"packed_bytes"`
}

// packable is tensors, and the files that they lie in.
type packable struct {
	tensors []checkpoint.Tensor
	files   []pack.File
}

// add leaves each file its segments, which depend on no other file.
func (w *packable) add(more packable) {
	for _, t := range more.tensors {
		t.File += len(w.files)
		w.tensors = append(w.tensors, t)
	}
	w.files = append(w.files, more.files...)
}

func packPath(ctx context.Context, con *console, path string, variant variantFlag, opts remote.Options) (report, error) {
	pipeline, err := variant.find(ctx, con, path, opts)
	if err != nil {
		return nil, err
	}
	var (
		r    packReport
		all  packable // packed as one, so that no component evicts another
		each []packable
	)
	for _, path := range modelPaths(pipeline, path) {
		ckpt, opened, err := remote.OpenPath(ctx, path, opts)
		if err != nil {
			return nil, err
		}
		con.warn(ckpt.Warnings...)
		w := packable{tensors: ckpt.Tensors}
		for _, f := range opened {
			defer f.Close()
			w.files = append(w.files, f)
		}
		all.add(w)
		r.Model, each = ckpt.Name, append(each, w)
	}
	opts.Cache.Logger = opts.Logger
	cache := nvme.NewCache(opts.Cache, opts.Counters)
	if err := r.pack(ctx, con, cache, all); err != nil || pipeline == nil {
		return r, err
	}
	r.Model = pipeline.Name
	for i, w := range each {
		set := pack.Open(ctx, cache, w.tensors, w.files)
		defer set.Close()
		own := set.Report()
		r.Components = append(r.Components, packedComponent{component{pipeline.Components[i], own.Bytes}, own.PackedBytes})
	}
	return r, ctx.Err()
}

func (r *packReport) pack(ctx context.Context, con *console, cache *nvme.Cache, w packable) (err error) {
	r.Dir = cache.Dir()
	// A set keeps its segments when the folder is deleted, so only a new one shows what the folder has.
	const rounds = 3
	for round := 0; ; round++ {
		set := pack.Open(ctx, cache, w.tensors, w.files)
		defer set.Close()
		switch {
		case round > 0 && set.Complete():
			return nil
		case round == rounds:
			con.warn(cache.Dir() + " keeps being emptied, so it lacks some of what was packed; run pack again")
			return nil
		}
		missing := set.Report().MissingBytes
		r.NewBytes = max(r.NewBytes, missing)
		bar := con.progress("packing", missing)
		r.Report, err = set.Pack(ctx, pack.PackOptions{Progress: bar.add})
		if bar.end(); err != nil {
			return err
		}
	}
}

func (r packReport) render(p *page) {
	p.linef("Model   %s, %s", r.Model, size.Format(r.Bytes))
	if r.Segments == 0 {
		p.linef("Packed  nothing: only BF16, F8_E4M3, F16 and F32 tensors are packed, and it has none of 4 KiB or more")
	} else {
		p.linef("Folder  %s", r.Dir)
		p.linef("Packed  to %s, %s of its size%s", size.Format(r.PackedBytes), packedShare(r.PackedBytes, r.Bytes), r.novelty())
	}
	if len(r.Components) > 0 {
		rows := [][]string{componentHeadings("PACKED", "SHARE")}
		for _, c := range r.Components {
			rows = append(rows, c.cells(size.Format(c.PackedBytes), packedShare(c.PackedBytes, c.Bytes)))
		}
		p.table("llrrr", rows)
	}
	rows := [][]string{{"DTYPE", "SIZE", "PACKED", "SHARE"}}
	for _, d := range r.DTypes {
		rows = append(rows, []string{d.Name, size.Format(d.Bytes), size.Format(d.PackedBytes), packedShare(d.PackedBytes, d.Bytes)})
	}
	p.table("lrrr", rows)
}

func (r packReport) novelty() string {
	if r.NewBytes == 0 {
		return "; all of that was there already"
	}
	return "; this run read " + size.Format(r.NewBytes)
}

func packedShare(packed, raw int64) string {
	if raw == 0 {
		return "-"
	}
	return fmt.Sprintf("%.3f", float64(packed)/float64(raw))
}
